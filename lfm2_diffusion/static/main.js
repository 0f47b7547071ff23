/** Wires the page together: its three views, the composer, and runs that arrive by link or file. */
import { fill, parseGaps } from "./asks.js";
import { focusPrompt, gapsField, hint, promptField, refreshComposer, startComposer } from "./composer.js";
import { button, byId, choice, element } from "./dom.js";
import { stopJob } from "./job.js";
import { readLink } from "./link.js";
import { Race } from "./race.js";
import { openRun } from "./saved-run.js";
import { model, ready } from "./server.js";
import { buildSettings } from "./settings.js";
import { notify } from "./status.js";
import { Turn } from "./turn.js";

const DEFAULT_FILL_PROMPT = "Complete the text.";

let view = "chat";
/** A prompt is waiting for the model. */
let waiting = false;
/** @type {Record<string, (Turn | Race)[]>} */
const threads = { chat: [], fill: [], race: [] };
const views = choice("Activity", { chat: "Chat", fill: "Fill the blanks", race: "Race" }, showView);
const loaded = ready().then((model) => {
	showExamples(model);
	return { model, settings: buildSettings(model) };
});

/** @param {string} name */
function showView(name) {
	view = name;
	views.set(name);
	document.body.dataset.view = name;
	for (const other of Object.keys(threads)) byId(other).hidden = other !== name;
	byId("new").textContent = name === "chat" ? "New chat" : "Start over";
	promptField().placeholder = name === "fill" ? DEFAULT_FILL_PROMPT : "Ask something";
	refreshComposer();
}

/** @param {Model} model */
function showExamples({ examples, fill_examples, lookahead }) {
	const prompts = examples.slice(0, 4).map((prompt) => ({ prompt, text: "" }));
	for (const [name, list] of Object.entries({ chat: prompts, fill: fill_examples, race: prompts })) {
		const buttons = list.map(({ prompt, text }) => {
			const pick = () => {
				promptField().value = prompt;
				if (text) gapsField().value = text;
				send();
				focusPrompt();
			};
			return button(text || prompt, pick, "example");
		});
		byId(name)
			.querySelector(".intro")
			?.append(element("div", "examples", ...buttons));
	}
	byId("lookahead").hidden = lookahead !== "block";
}

/** @template {Turn | Race} Entry @param {Entry} entry */
function add(entry) {
	threads[view].push(entry);
	byId(view).lastElementChild?.append(entry.node);
	entry.node.scrollIntoView({ block: "start" });
	return entry;
}

/** The chat so far, as of the last turn that has an answer. @returns {Message[]} */
function conversation() {
	const run = threads.chat
		.map((turn) => ("answer" in turn ? turn.answer?.run : undefined))
		.findLast((run) => run?.text);
	return run ? [...run.ask.messages, { role: "assistant", content: run.text }] : [];
}

async function send() {
	if (!model) hint("This will be sent as soon as the model is ready.");
	if (waiting) return;
	waiting = true;
	const { model: served, settings } = await loaded;
	waiting = false;
	hint("");
	const content = promptField().value.trim() || (view === "fill" ? DEFAULT_FILL_PROMPT : "");
	if (!content) return promptField().focus();
	const ask = { ...settings, messages: [{ role: "user", content }] };
	if (view === "fill") {
		const canvas = parseGaps(gapsField().value);
		if (!canvas.includes(null)) return hint("Mark at least one gap with three underscores: ___");
		add(new Turn(ask.messages)).send(fill(ask, canvas, served));
	} else {
		promptField().value = "";
		stopJob();
		if (view === "race") add(new Race(ask, served)).start();
		else add(new Turn(ask.messages)).send({ ...ask, messages: [...conversation(), ...ask.messages] });
	}
	refreshComposer();
}

/** Adds a turn that began elsewhere. @param {Ask} ask */
function addGuest({ messages }) {
	showView("chat");
	return add(new Turn(messages, messages.slice(0, -1)));
}

/** @param {File | undefined} file */
async function openFile(file) {
	if (!file) return;
	try {
		const run = await openRun(file);
		addGuest(run.ask).play(run);
	} catch (error) {
		notify(`${file.name} cannot be played: ${/** @type {Error} */ (error).message}.`);
	}
}

async function openLink() {
	try {
		const link = readLink(location.hash);
		if (!link) return;
		const served = (await loaded).model.model;
		if (link.model !== served) {
			if (link.ask.canvas?.some(Number.isInteger))
				throw new Error(`it edits an answer by ${link.model}, and this server runs ${served}`);
			notify(`This link was made with ${link.model}. This server runs ${served}, so the answer will differ.`);
		}
		history.replaceState(null, "", location.pathname + location.search);
		addGuest(link.ask).send(link.ask);
	} catch (error) {
		notify(`This link cannot be opened: ${/** @type {Error} */ (error).message}.`);
	}
}

function acceptFiles() {
	const picker = /** @type {HTMLInputElement} */ (byId("file"));
	byId("open").onclick = () => picker.click();
	picker.onchange = () => {
		openFile(picker.files?.[0]);
		picker.value = "";
	};
	for (const type of /** @type {const} */ (["dragover", "dragleave", "drop"])) {
		addEventListener(type, (event) => {
			if (!event.dataTransfer?.types.includes("Files")) return;
			event.preventDefault();
			document.body.classList.toggle("dropping", type === "dragover");
			if (type === "drop") openFile(event.dataTransfer.files[0]);
		});
	}
}

const sheet = /** @type {HTMLDialogElement} */ (byId("settings"));
byId("open-settings").onclick = () => {
	sheet.showModal();
	// A cross-site frame refuses the autofocus attribute.
	byId("close-settings").focus();
};
byId("close-settings").onclick = () => sheet.close();
sheet.onclick = (event) => {
	if (event.target === sheet) sheet.close();
};
byId("new").onclick = () => {
	stopJob();
	for (const entry of threads[view].splice(0)) entry.remove();
	focusPrompt();
};
byId("views").append(views.node);
addEventListener("hashchange", openLink);
startComposer(send);
acceptFiles();
showView(view);
openLink();
