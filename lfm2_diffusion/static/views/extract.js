/** @import { Tool } from "./result.js" */
import { each, list, number, object, optional, text } from "../sharing/checks.js";
import { element, meter } from "../ui/dom.js";
import { fieldsOf, isField, nameOf } from "./fields.js";
import { typed } from "./lists.js";
import { isOneText } from "./result.js";

/** Each value, and where it stands in the text. @type {Tool<Extraction, Extracted>} */
export const EXTRACT = {
	view: "extract",
	waiting: "Looking for each field…",

	requestOf: (draft) => ({ texts: [draft.text], fields: fieldsOf(draft.fields) }),

	draftOf({ texts: [text], fields }) {
		if (!Array.isArray(fields)) return { text, fields: JSON.stringify(fields) };
		const plain = fields.map((field) => (typeof field === "string" ? field : `${field.name}: ${field.type}`));
		return { text, fields: typed(fields, plain.join(", "), fieldsOf) };
	},

	isRequest: (request) =>
		isOneText(request?.texts) && (list(isField)(request.fields) || object(request.fields?.properties)),
	isFound: (found) =>
		object(found?.values) &&
		each(list((span) => list(number)(span) && span.length === 2))(found.spans) &&
		each(number)(found.confidence) &&
		optional(each(text))(found.ambiguous),
	titleOf: ({ fields }) => (Array.isArray(fields) ? fields.map(nameOf) : Object.keys(fields.properties)).join(", "),
	textOf: ({ values }) => JSON.stringify(values, null, 2),

	draw({ values, spans, confidence, ambiguous }, source) {
		const [marks, doubts] = [mark(source, spans), new Map(Object.entries(ambiguous ?? {}))];
		const rows = Object.entries(values).map(([name, value]) => {
			const items = [value ?? []].flat();
			const found = valueRow(items.length ? items : ["not found"], confidence[name], marks.get(name) ?? []);
			const doubt = doubts.has(name) ? [element("p", "warning", doubts.get(name) ?? "")] : [];
			return [element("dt", {}, name), element("dd", items.length ? "" : "absent", found, ...doubt)];
		});
		return [element("dl", "values", ...rows.flat())];
	},
};

/** Spans count code points, and may overlap. Returns each field's marks. @param {HTMLElement} source @param {Extracted["spans"]} spans */
function mark(source, spans) {
	const characters = [...source.textContent];
	const edges = [...new Set([0, ...Object.values(spans).flat(2)])].sort((one, other) => one - other);
	/** @type {Map<string, HTMLElement[]>} */ const marks = new Map(Object.keys(spans).map((name) => [name, []]));
	const parts = edges.map((start, index) => {
		const stop = edges[index + 1];
		const part = characters.slice(start, stop).join("");
		const names = [...marks.keys()].filter((name) => spans[name].some(([from, to]) => from <= start && start < to));
		if (!names.length) return part;
		const node = element("mark", { title: names.join(", ") }, part);
		node.dataset.ends = names.filter((name) => spans[name].some(([, to]) => to === stop)).join(", ");
		for (const name of names) marks.get(name)?.push(node);
		return node;
	});
	source.replaceChildren(...parts);
	return marks;
}

/** A field's row highlights its spans, and a click scrolls to the first. @param {unknown[]} items @param {number} sure @param {HTMLElement[]} marks */
function valueRow(items, sure, marks) {
	const label = items.map((item) => (typeof item === "boolean" ? (item ? "yes" : "no") : String(item))).join(" · ");
	const row = meter(label, sure, element(marks.length ? "button" : "div", "meter"));
	/** @param {boolean} lit */
	const light = (lit) => () => {
		for (const node of marks) node.classList.toggle("lit", lit);
	};
	row.onpointerenter = row.onfocus = light(true);
	row.onpointerleave = row.onblur = light(false);
	row.onclick = () => marks[0]?.scrollIntoView({ block: "nearest" });
	return row;
}
