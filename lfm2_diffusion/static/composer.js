/** The box at the bottom of the page: the prompt, and the text with gaps. */
import { parseGaps } from "./asks.js";
import { button, byId, element, note } from "./dom.js";
import { busy, stopJob } from "./job.js";

export const promptField = () => /** @type {HTMLTextAreaElement} */ (byId("prompt"));
export const gapsField = () => /** @type {HTMLTextAreaElement} */ (byId("gaps"));

/** A touch screen is left alone, as its keyboard would cover the answer. */
export function focusPrompt() {
	if (matchMedia("(pointer: fine)").matches) promptField().focus({ preventScroll: true });
}

/** @param {() => void} send */
export function startComposer(send) {
	byId("send").onclick = () => (busy() ? stopJob() : send());
	for (const field of [promptField(), gapsField()]) {
		field.oninput = refreshComposer;
		field.onkeydown = (event) => {
			if (event.key === "Escape") stopJob();
			if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
			event.preventDefault();
			send();
		};
	}
}

/** Fits the fields to their text and previews the masks. */
export function refreshComposer() {
	for (const field of [promptField(), gapsField()]) {
		field.style.height = "auto";
		field.style.height = `${field.scrollHeight}px`;
	}
	const canvas = parseGaps(gapsField().value);
	const parts = canvas.includes(null) ? canvas.map((item) => (item === null ? element("i") : String(item))) : [];
	byId("preview").replaceChildren(...parts);
	hint("");
}

/** @param {string} text */
export function hint(text) {
	byId("hint").textContent = text;
}

/** Says what went wrong, and offers the prompt back. @param {Failure} failure @param {string} prompt @param {Node[]} actions */
export function failureNote({ error, code }, prompt, ...actions) {
	const edit = button("Edit prompt", () => restorePrompt(prompt));
	const node = note(error, ...actions, edit);
	node.classList.toggle("failure", code !== "stopped");
	return node;
}

/** Puts a prompt back, above whatever has been typed since. @param {string} text */
function restorePrompt(text) {
	const field = promptField();
	if (!field.value.includes(text)) field.value = `${text}\n${field.value}`.trim();
	refreshComposer();
	field.focus();
}
