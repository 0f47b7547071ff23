/** Classify's labels and examples, from what was typed. Both throw a `Refusal` that says what is lacking. */
import { list, parseJson, parseObject, text } from "../sharing/checks.js";
import { Refusal } from "../stream/server.js";
import { linesOf, split, unbulleted, unfenced, unquoted, unwrapped } from "./lists.js";

const MAX_LABELS = 256;
/** Separators, by precedence: the first that gives two labels is used, so a label may hold the later ones. */
const SEPARATORS = [
	/(?<![,;])\n/,
	/[;；|\t]\n?/,
	/,\s+(?:or|and)\s|(?<!\d),|,(?!\d)|[，、\n]|(?<=,\s\S+)\sor\s(?=\S+$)/,
	/,(?!\d{3}(?!\d))/,
	/\s(?:or|and)\s|\//,
];
/** Between an example's text and its label. */
const JOINT = /\s*(?:-+>|=+>?|→|[:,;|\t]|\s[-–—]\s)\s*/.source;

/** @param {string} typed */
export function labelsOf(typed) {
	const source = unfenced(typed);
	const json = parseJson(source);
	const lines = linesOf(unwrapped(source)).map(unbulleted).join("\n");
	// Lines that end in a comma are one list that was wrapped.
	const ways = SEPARATORS.slice(Number(/[,;]\n/.test(lines))).map((separator) => split(lines, separator));
	const items = list(text)(json) ? json : (ways.find((items) => items.length > 1) ?? []).map(unquoted);
	/** @type {string[]} */ const labels = [...new Set(items)].filter(Boolean);
	if (labels.length < 2)
		throw new Refusal("Give two labels or more, with commas between them or one a line.", { cause: "labels" });
	if (labels.length > MAX_LABELS)
		throw new Refusal(`There are ${labels.length} labels; the limit is ${MAX_LABELS}.`, { cause: "labels" });
	return labels;
}

/** @type {(value: any) => boolean} */
export const isExample = (value) => text(value?.text) && text(value.label);

/** Parses one example a line, with its label at either end. @param {string} typed @param {string[]} labels */
export function examplesOf(typed, labels) {
	const source = unfenced(typed);
	const json = parseJson(source);
	const byLength = labels.toSorted((one, other) => other.length - one.length);
	const names = byLength.map((label) => label.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
	const label = `["'“]?(?<label>${names})["'”]?`;
	const forms = [`(?<text>.+?)${JOINT}${label}\\.?`, `${label}${JOINT}(?<text>.+)`, `(?<text>.+?)\\s*\\(${label}\\)`];
	const patterns = forms.map((form) => new RegExp(`^${form}$`, "i"));
	/** @param {string} line */
	const read = (line) => {
		const found = patterns.map((pattern) => unbulleted(line).match(pattern)?.groups).find(Boolean);
		return found ? { text: unquoted(found.text), label: found.label } : parseObject(line);
	};
	/** @type {any[]} */ const examples = Array.isArray(json) ? json : linesOf(source).map(read);
	return examples.map((example, index) => {
		/** @param {string} label */ const isLike = (label) => label.toLowerCase() === example.label.toLowerCase();
		const label = isExample(example) && (labels.includes(example.label) ? example.label : labels.find(isLike));
		if (label) return { text: String(example.text), label: String(label) };
		const fault = `Example ${index + 1} names none of the labels. Write it as: some text -> ${labels[0]}`;
		throw new Refusal(fault, { cause: "examples" });
	});
}
