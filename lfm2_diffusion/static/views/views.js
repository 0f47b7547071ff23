/** The views, each with its thread, and which of them is on show. */

import { Thread } from "../chat/thread.js";
import { showBoxes } from "../ui/composer.js";
import { byId, choice } from "../ui/dom.js";
import { ACTIVITIES } from "./activities.js";

const names = Object.keys(ACTIVITIES);
const tabs = choice("Activity", Object.fromEntries(names.map((name) => [name, ACTIVITIES[name].name])), showView);

export let view = "chat";
export const threads = Object.fromEntries(
	names.map((name) => [name, new Thread(byId(name).children[1], name === "chat")]),
);

/** @param {string} name */
export function showView(name) {
	view = name;
	tabs.set(name);
	document.body.dataset.view = name;
	for (const other of names) byId(other).hidden = other !== name;
	byId("new").textContent = name === "chat" ? "New chat" : "Start over";
	showBoxes(name);
}

export function startViews() {
	byId("views").append(tabs.node);
	showView(view);
}
