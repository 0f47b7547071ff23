/** A schema from typed fields, and the values of a JSON answer with how sure the model was of each. */
import { listed, meter } from "./dom.js";
import { Refusal } from "./server.js";

/** @type {Record<string, object>} */
const TYPES = {
	string: { type: "string" },
	number: { type: "number" },
	integer: { type: "integer" },
	boolean: { type: "boolean" },
	list: { type: "array", items: { type: "string" } },
};
const KEY_OR_VALUE = /("(?:[^"\\]|\\.)*"|[-+.\w]+)(\s*:)?/g;

/** @param {string} text Fields such as "name, age: integer", or a JSON Schema. @returns {object} */
export function schemaOf(text) {
	try {
		if (text.startsWith("{")) return JSON.parse(text);
	} catch (error) {
		throw new Refusal(`The schema is not JSON: ${/** @type {Error} */ (error).message}`);
	}
	const fields = listed(text).map((field) => {
		const [, name, type = "string"] = field.match(/^(.+?)(?:\s*[:(]\s*(.*?)\)?)?$/) ?? [];
		if (Object.hasOwn(TYPES, type.toLowerCase())) return [name, TYPES[type.toLowerCase()]];
		throw new Refusal(`“${type}” is no type. There are: ${Object.keys(TYPES).join(", ")}.`);
	});
	if (!fields.length) throw new Refusal("Name the fields, such as: name, age: integer");
	const properties = Object.fromEntries(fields);
	return { type: "object", properties, required: Object.keys(properties), additionalProperties: false };
}

/** A row for each value left of the first mask. Its confidence is the product of its tokens'. @param {Frame} frame */
export function valuesIn({ tokens, confidence }) {
	const settled = tokens.slice(0, tokens.concat(null).indexOf(null));
	const slotAt = settled.flatMap((token, slot) => Array(token?.length).fill(slot));
	// A string that is still open is no value yet.
	const text = settled.join("").match(/^(?:"(?:[^"\\]|\\.)*"|[^"])*/)?.[0] ?? "";
	const rows = [];
	let key = "";
	for (const { 1: literal, 2: colon, index } of text.matchAll(KEY_OR_VALUE)) {
		const slots = [...new Set(slotAt.slice(index, index + literal.length))];
		const share = slots.reduce((share, slot) => share * (confidence?.[slot] ?? 1), 1);
		if (colon) key = literal.slice(1, -1);
		else rows.push(meter(`${key}: ${literal}`, share));
	}
	return confidence ? rows : [];
}
