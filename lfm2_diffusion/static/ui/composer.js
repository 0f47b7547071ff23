/** The box at the bottom of the page. Each view has boxes of its own there, and the first is its main one. */

import { busy, stopJob } from "../stream/job.js";
import { openRequests, server } from "../stream/server.js";
import { button, byId } from "./dom.js";

const WAIT = "The last one is not finished yet. Wait for it, or press Stop.";

const groups = () => [...byId("composer").querySelectorAll("div")].filter(({ dataset }) => dataset.for);
const boxes = (view = document.body.dataset.view) => [
	.../** @type {NodeListOf<HTMLTextAreaElement>} */ (document.querySelectorAll(`[data-for="${view}"] textarea`)),
];
const isTouch = () => matchMedia("(pointer: coarse)").matches;
/** What the page, and not the visitor, last put into a box. @type {WeakMap<Element, string>} */
const offered = new WeakMap();

/** What has been typed, by the boxes' names. @param {string} [view] @returns {Draft} */
export const draft = (view) => Object.fromEntries(boxes(view).map(({ name, value }) => [name, value]));

/** Fills the boxes that the visitor has not typed in. @param {Draft} values @param {string} [view] */
export function offer(values, view) {
	for (const box of boxes(view).filter((box) => !box.value || box.value === offered.get(box))) {
		box.value = values[box.name] ?? "";
		offered.set(box, box.value);
	}
	refreshComposer(true);
}

/** @param {Draft} values @param {string} [view] */
export function setDraft(values, view) {
	for (const box of boxes(view)) box.value = values[box.name] ?? "";
}

/** @param {string} view */
export function showBoxes(view) {
	for (const group of groups()) group.hidden = group.dataset.for !== view;
	refreshComposer(byId(view).querySelector(".turn") !== null);
}

/** A touch screen is left alone, as its keyboard would cover the answer. */
export function focusPrompt() {
	if (!isTouch()) boxes()[0].focus({ preventScroll: true });
}

/** @param {() => void} send */
export function startComposer(send) {
	byId("send").onclick = () => {
		if (busy()) return stopJob();
		// The button becomes Stop, so a second Enter there would end the request.
		if (byId("send").matches(":hover")) focusPrompt();
		send();
	};
	for (const box of byId("composer").querySelectorAll("textarea")) {
		// A phone has no Shift+Enter, and a view with several boxes takes texts and lists of several lines.
		const takesLines = () => "lines" in box.dataset || (isTouch() && boxes().length > 1);
		box.oninput = () => refreshComposer();
		box.onclick = () => fitBoxes(false);
		box.onfocus = () => {
			box.enterKeyHint = takesLines() ? "enter" : "send";
		};
		box.onkeydown = (event) => {
			if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
			if (takesLines() && !event.ctrlKey && !event.metaKey) return;
			event.preventDefault();
			if (!openRequests) send();
			else if (boxes()[0].value.trim()) hint(WAIT);
		};
	}
	server.addEventListener("idle", () => byId("hint").textContent === WAIT && hint(""));
	// Content that is scrolled into sight must not end up behind the composer.
	const dock = byId("dock");
	new ResizeObserver(() => document.documentElement.style.setProperty("--dock", `${dock.offsetHeight}px`)).observe(
		dock,
	);
}

/** @param {boolean} sent The boxes then keep to one line each. */
function fitBoxes(sent) {
	byId("composer").classList.toggle("sent", sent && boxes().length > 1);
	for (const box of boxes()) {
		box.style.height = "auto";
		box.style.height = `${box.scrollHeight}px`;
	}
}

export function refreshComposer(sent = false) {
	fitBoxes(sent);
	hint("");
}

/** @param {string} text @param {unknown} [name] Of the box that it is about. */
export function hint(text, name) {
	byId("hint").textContent = text;
	boxes()
		.find((box) => box.name === name)
		?.focus();
}

/** Puts a prompt back, above whatever has been typed since. @param {string} prompt */
export const editButton = (prompt) =>
	button("Edit prompt", () => {
		const [box] = boxes();
		if (!box.value.includes(prompt)) box.value = `${prompt}\n${box.value}`.trim();
		refreshComposer();
		box.focus();
	});
