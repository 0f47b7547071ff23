/** Wires the page together: its views, the composer, and runs that arrive by link or file. */
import { ACTIVITIES } from "./activities.js";
import { draft, focusPrompt, hint, offer, promptField, refreshComposer, startComposer } from "./composer.js";
import { button, byId, choice } from "./dom.js";
import { askOf, readLink } from "./link.js";
import { playRecording } from "./recording.js";
import { taskOf } from "./run.js";
import { openRun } from "./saved-run.js";
import { denoises, look, model, Refusal, server } from "./server.js";
import { buildSettings } from "./settings.js";
import { notify } from "./status.js";
import { forgetChat, keepChat } from "./storage.js";
import { Thread } from "./thread.js";
import { Turn } from "./turn.js";

let view = "chat";
const names = Object.keys(ACTIVITIES);
const threads = Object.fromEntries(names.map((name) => [name, new Thread(byId(name).children[1], name === "chat")]));
const views = choice("Activity", Object.fromEntries(names.map((name) => [name, ACTIVITIES[name].name])), showView);

/** @param {string} name */
function showView(name) {
	view = name;
	views.set(name);
	document.body.dataset.view = name;
	for (const other of names) byId(other).hidden = other !== name;
	for (const field of byId("composer").querySelectorAll("textarea"))
		field.hidden = (field.dataset.for ?? name) !== name;
	byId("new").textContent = name === "chat" ? "New chat" : "Start over";
	promptField().placeholder = ACTIVITIES[name].placeholder;
	refreshComposer();
}

/** @param {Model} model */
function adopt(model) {
	buildSettings(model);
	for (const name of names) {
		const buttons = ACTIVITIES[name].examples(model).map((example) => {
			const pick = () => {
				start({ ...draft(), ...example });
				offer(example);
				focusPrompt();
			};
			return button(example.gaps ?? example.prompt, pick, "example");
		});
		byId(name)
			.querySelector(".examples")
			?.replaceChildren(...buttons);
		for (const turn of threads[name].turns) turn.draw();
	}
	byId("lengths").hidden = model.shapes;
	for (const node of document.querySelectorAll("[data-denoises]"))
		node.toggleAttribute("hidden", node.getAttribute("data-denoises") !== String(denoises(model)));
	// A visitor may paste this into a shell.
	const name = /^\w[\w./+-]*$/.test(model.model) ? model.model : "MODEL";
	byId("convert").textContent = `lfm2-diffusion convert ${name} OUT`;
}

/** True if it has begun. @param {Required<Draft>} typed */
function start(typed) {
	try {
		ACTIVITIES[view].start(typed, threads[view]);
		return true;
	} catch (error) {
		if (!(error instanceof Refusal)) throw error;
		hint(error.message);
	}
}

/** Fill keeps its prompt, which goes with the text that stays below it. */
function send() {
	if (view === "fill") start(draft());
	else if (!draft().prompt) promptField().focus();
	else if (start(draft())) {
		promptField().value = "";
		refreshComposer();
	}
}

/** Adds a turn that began elsewhere. The ids of an edit are no part of its task. @param {Ask} ask */
function addGuest(ask) {
	showView("chat");
	const task = ask.canvas?.some(Number.isInteger) ? {} : taskOf(ask);
	return threads.chat.add(new Turn(threads.chat, ask.messages, task));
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
		if (!model) await new Promise((resolve) => server.addEventListener("model", resolve));
		askOf(link, /** @type {Model} */ (model));
		history.replaceState(null, "", location.pathname + location.search);
		addGuest(link.ask).send((model) => askOf(link, model));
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
	threads[view].clear();
	if (view === "chat") forgetChat();
	focusPrompt();
};
byId("views").append(views.node);
server.addEventListener("model", () => model && adopt(model));
addEventListener("focus", () => look());
addEventListener("hashchange", openLink);
playRecording();
look();
startComposer(send);
acceptFiles();
showView(view);
keepChat(threads.chat);
openLink();
