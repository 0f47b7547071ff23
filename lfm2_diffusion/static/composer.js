/** The box at the bottom of the page: the prompt, and each view's other fields. */
import { button, byId, element, note } from "./dom.js";
import { busy, stopJob } from "./job.js";

const fields = () => [...byId("composer").querySelectorAll("textarea")];
export const promptField = () => fields()[0];

/** What has been typed, by the fields' names. */
export const draft = () =>
	/** @type {Required<Draft>} */ (Object.fromEntries(fields().map(({ name, value }) => [name, value.trim()])));

/** Fills the empty fields but the prompt, so that an example can be varied. @param {Record<string, string>} example */
export function offer(example) {
	for (const field of fields().slice(1)) field.value ||= example[field.name] ?? "";
	refreshComposer();
}

/** A touch screen is left alone, as its keyboard would cover the answer. */
export function focusPrompt() {
	if (matchMedia("(pointer: fine)").matches) promptField().focus({ preventScroll: true });
}

/** @param {() => void} send */
export function startComposer(send) {
	// The second half of a double click would undo the first.
	byId("send").onclick = ({ detail }) => detail < 2 && (busy() ? stopJob() : send());
	for (const field of fields()) {
		field.oninput = refreshComposer;
		field.onkeydown = (event) => {
			if (event.key === "Escape") stopJob();
			if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
			event.preventDefault();
			send();
		};
	}
}

/** Fits the fields to their text. */
export function refreshComposer() {
	for (const field of fields()) {
		field.style.height = "auto";
		field.style.height = `${field.scrollHeight}px`;
	}
	hint("");
}

/** @param {string} text */
export function hint(text) {
	byId("hint").textContent = text;
}

/** A long one scrolls, so that its answer is in sight. @param {string} text */
export const promptHeading = (text) =>
	element("h2", { className: "prompt", tabIndex: text.length > 99 ? 0 : -1 }, text);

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
