/** Wires the page together. */

import { playRecording } from "./canvas/recording.js";
import { keepChat } from "./chat/chats.js";
import { acceptGuests } from "./sharing/guests.js";
import { restoreTurns } from "./sharing/storage.js";
import { keepTab } from "./sharing/tab.js";
import { stopJob } from "./stream/job.js";
import { denoises, look, model, Refusal, server } from "./stream/server.js";
import { draft, focusPrompt, hint, offer, refreshComposer, setDraft, startComposer } from "./ui/composer.js";
import { button, byId, guardDoubleClicks } from "./ui/dom.js";
import { buildSettings } from "./ui/settings.js";
import { mention, notify } from "./ui/status.js";
import { ACTIVITIES } from "./views/activities.js";
import { previewNoise, startRestore } from "./views/restore.js";
import { showView, startViews, threads, view } from "./views/views.js";

const NO_CHAT =
	"This model cannot chat until “lfm2-diffusion convert” teaches it. As it is, it fills gaps and finds labels and fields.";

/** @param {Model} model */
function adopt(model) {
	buildSettings(model);
	for (const [name, { examples, keepsDraft }] of Object.entries(ACTIVITIES)) {
		const buttons = examples(model).map((example) => {
			const pick = () => {
				if (keepsDraft) offer(example);
				start(example);
				focusPrompt();
			};
			return button(example.gaps ?? example.text ?? example.prompt, pick, "example");
		});
		byId(name)
			.querySelector(".examples")
			?.replaceChildren(...buttons);
		for (const turn of threads[name].turns) turn.draw();
	}
	if (!model.chats) {
		mention(NO_CHAT);
		if (view === "chat") showView("fill");
	}
	byId("lengths").hidden = model.shapes;
	for (const node of document.querySelectorAll("[data-denoises]"))
		node.toggleAttribute("hidden", node.getAttribute("data-denoises") !== String(denoises(model)));
	// A visitor may paste this into a shell.
	const name = /^\w[\w./+-]*$/.test(model.model) ? model.model : "MODEL";
	byId("convert").textContent = `lfm2-diffusion convert ${name} OUT`;
}

/** True if it has begun. @param {Draft} typed */
function start(typed) {
	const trimmed = Object.entries(typed).map(([name, value]) => [name, value.trim()]);
	try {
		ACTIVITIES[view].start(Object.fromEntries(trimmed), threads[view]);
		return true;
	} catch (error) {
		if (!(error instanceof Refusal)) throw error;
		hint(error.message, error.cause);
	}
}

function send() {
	if (!start(draft())) return;
	if (!ACTIVITIES[view].keepsDraft) setDraft({});
	refreshComposer(true);
}

/** The chat that is about to be cleared can be had back, until another begins. */
function offerUndo() {
	stopJob();
	const records = threads.chat.records();
	if (!records.length) return;
	const undo = button("Undo", () => {
		showView("chat");
		restoreTurns(threads.chat, records);
	});
	const node = notify("The chat has been cleared.", undo);
	const watcher = new MutationObserver(() => {
		if (!threads.chat.turns.length) return;
		node?.dispatchEvent(new Event("dismiss"));
		watcher.disconnect();
	});
	watcher.observe(threads.chat.node, { childList: true });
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
	if (view === "chat") offerUndo();
	else setDraft({});
	threads[view].clear();
	refreshComposer();
	focusPrompt();
};
addEventListener("restore", (event) => {
	showView("restore");
	setDraft({ text: /** @type {CustomEvent} */ (event).detail });
	refreshComposer();
	previewNoise();
	byId("noise").focus();
});
addEventListener(
	"keydown",
	({ key }) =>
		key === "Escape" && !sheet.open && !document.querySelector(".inspector.pinned:not([hidden])") && stopJob(),
	true,
);
server.addEventListener("model", () => model && adopt(model));
addEventListener("focus", () => look());
// Stopped, a running answer keeps its words across a reload. Not every browser has the earlier event.
for (const type of ["beforeunload", "pagehide"]) addEventListener(type, stopJob);
guardDoubleClicks();
playRecording();
look();
startComposer(send);
startViews();
startRestore();
keepChat(threads.chat);
keepTab();
acceptGuests();
