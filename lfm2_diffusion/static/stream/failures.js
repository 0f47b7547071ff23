/** Says what went wrong, in the page's words: a visitor has never seen the API's. */
import { note } from "../ui/dom.js";

/** By field of a request, what its box holds: all of it, and one item. @type {Record<string, string[]>} */
const BOXES = {
	texts: ["The text"],
	template: ["The text"],
	question: ["The question"],
	labels: ["The list of labels", "Label"],
	examples: ["The list of examples", "Example"],
	fields: ["The list of fields", "Field"],
};

/** @param {Failure} failure */
function worded({ error, field = "" }) {
	if (!Object.hasOwn(BOXES, field)) return error.replace(/^The canvas /, "The answer ");
	const [whole, item] = BOXES[field];
	const [, index, rest] = error.match(new RegExp(`^(?:${field}(?:\\.(\\d+))?[^:]*: )?(.*)`, "s")) ?? [];
	const subject = item && index ? `${item} ${Number(index) + 1}` : whole;
	const sentence = rest.replace(/^(?:The (?:prompt|template)|String|List|Input) /, `${subject} `);
	const plain = sentence.replace(" slots", " tokens").replace(" after validation", "").replace(` in ${field}.`, ".");
	return sentence === rest && rest !== error && item ? `${subject}: ${plain}` : plain;
}

/** @param {Failure} failure @param {Node[]} actions */
export function failureNote(failure, ...actions) {
	const node = note(worded(failure), ...actions);
	node.classList.toggle("failure", failure.code !== "stopped");
	return node;
}
