/** The recorded run that greets a visitor. It needs no model. */

import { parseRun } from "../sharing/saved-run.js";
import { byId, iconButton } from "../ui/dom.js";
import { Canvas } from "./canvas.js";
import { Player } from "./player.js";

export async function playRecording() {
	const run = parseRun(await (await fetch("static/recording.ndjson")).text());
	const canvas = new Canvas(run);
	const draw = () => canvas.draw(player.index, true);
	const player = new Player(run, () => 0, draw);
	byId("recorded-prompt").textContent = run.ask.messages[0].content;
	byId("recorded-model").textContent = run.first?.model ?? "";
	byId("recorded-prompt").after(
		iconButton("again", "Play the recording again", () => player.replay()),
		canvas.node,
	);
	if (matchMedia("(prefers-reduced-motion)").matches) player.seek(Infinity);
	else player.play();
}
