/** @import { Tool } from "./result.js" */
import { each, list, number, object, optional, text } from "../sharing/checks.js";
import { element, meter } from "../ui/dom.js";
import { isOneText, typed } from "./result.js";

/** @param {string | Field} field */
const nameOf = (field) => (typeof field === "string" ? field : field.name);
/** @type {(value: any) => boolean} */
const isField = (value) => text(value) || (text(value?.name) && optional(Array.isArray)(value.enum));

/** What the server took a field to be. @param {Field} [field] */
function kindOf(field) {
	const kind = field?.enum ? `one of ${field.enum.join(", ")}` : field?.type === "string" ? "text" : field?.type;
	return [kind, field?.description].filter(Boolean).join(": ");
}

/** Each value, and where it stands in the text. @type {Tool<Extraction, Extracted>} */
export const EXTRACT = {
	view: "extract",
	waiting: "Looking for each field…",

	requestOf: ({ text, fields }) => ({ texts: [text], fields: fields ?? "" }),
	draftOf: ({ texts: [text], fields }) => ({ text, fields: typed(fields) }),

	isRequest: (request) =>
		isOneText(request?.texts) &&
		(text(request.fields) || list(isField)(request.fields) || object(request.fields?.properties)),
	isReply: ({ results: [found], fields }) =>
		optional(list(isField))(fields) &&
		object(found?.values) &&
		each(list((span) => list(number)(span) && span.length === 2))(found.spans) &&
		each(number)(found.confidence) &&
		optional(each(text))(found.ambiguous),
	titleOf(request, reply) {
		const fields = reply?.fields ?? request.fields;
		if (typeof fields === "string") return fields;
		return (Array.isArray(fields) ? fields.map(nameOf) : Object.keys(fields.properties)).join(", ");
	},
	textOf: ({ values }) => JSON.stringify(values, null, 2),

	draw({ results: [{ values, spans, confidence, ambiguous }], fields }, source) {
		const [marks, doubts] = [mark(source, spans), new Map(Object.entries(ambiguous ?? {}))];
		const rows = Object.entries(values).map(([name, value]) => {
			const items = [value ?? []].flat();
			const found = valueRow(items.length ? items : ["not found"], confidence[name], marks.get(name) ?? []);
			const doubt = doubts.has(name) ? [element("p", "warning", doubts.get(name) ?? "")] : [];
			const kind = element("small", {}, kindOf(fields?.find((field) => field.name === name)));
			return [
				element("dt", {}, element("span", {}, name), kind),
				element("dd", items.length ? "" : "absent", found, ...doubt),
			];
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
