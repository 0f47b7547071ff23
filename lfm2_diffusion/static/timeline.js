/** @import { Player } from "./player.js" */
import { level } from "./canvas.js";
import { element, iconButton, svg } from "./dom.js";

/** Play, pause and a slider whose track is the run's map: steps from left to right, slots from top to bottom. */
export class Timeline {
	#map = svg("svg", { class: "map", preserveAspectRatio: "none", "aria-hidden": "true" });
	#slider = element("input", { type: "range", min: "0", ariaLabel: "Step" });
	#position = element("span", "position");
	#play = iconButton("play", "Play", () => this.#toggle());
	#pause = iconButton("pause", "Pause", () => this.#toggle());
	#track = element("div", "track");
	#mapped = "";

	/** @param {Player} player */
	constructor(player) {
		this.player = player;
		this.#slider.oninput = () => player.seek(this.#slider.valueAsNumber);
		this.#slider.onkeydown = (event) => {
			if (event.key !== " ") return;
			event.preventDefault();
			this.#toggle();
		};
		this.#track.append(this.#map, this.#slider);
		this.node = element("div", "timeline", this.#play, this.#pause, this.#track, this.#position);
	}

	#toggle() {
		if (this.player.playing) this.player.seek();
		else this.player.play();
	}

	/** @param {string} scale */
	draw(scale) {
		const { run, index, playing } = this.player;
		const last = run.frames.length - 1;
		this.node.hidden = last < 0;
		if (last < 0) return;
		const [shown, other] = playing ? [this.#pause, this.#play] : [this.#play, this.#pause];
		shown.hidden = false;
		if (document.activeElement === other) shown.focus();
		other.hidden = true;

		const position = `${run.frames[index].step} of ${run.latest.step}`;
		Object.assign(this.#slider, { max: last, value: index, ariaValueText: `Step ${position}` });
		this.#position.textContent = `step ${position}`;
		this.#track.style.setProperty("--played", String(index / (last || 1)));
		const mapped = `${last} ${run.ended} ${scale}`;
		if (mapped !== this.#mapped) this.#drawMap(scale);
		this.#mapped = mapped;
	}

	/** @param {string} scale */
	#drawMap(scale) {
		const { run } = this.player;
		const steps = run.frames.length - 1;
		let [rows, blocks] = [run.ended ? run.length : 1, ""];
		/** @type {Node[]} */ const marks = [];
		run.frames.slice(1).forEach((frame, x) => {
			const [start, stop] = frame.block ?? [0, 0];
			if (!run.ended) rows = Math.max(rows, stop);
			blocks += `M${x} ${start}h1V${stop}h-1z`;
			for (const slot of frame.revealed) {
				if (run.reveals[slot] !== frame) continue;
				const mark = svg("rect", { x, y: slot, width: 1, height: 1 });
				const tint = level(run, slot, scale);
				mark.classList.toggle("tinted", tint !== undefined);
				mark.style.setProperty("--level", String(tint ?? 0));
				marks.push(mark);
			}
		});
		this.#map.setAttribute("viewBox", `0 0 ${steps || 1} ${rows || 1}`);
		this.#map.replaceChildren(svg("path", { d: blocks }), ...marks);
	}
}
