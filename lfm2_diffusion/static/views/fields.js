/** Extract's fields, from what was typed. */
import { list, object, parseJson, text } from "../sharing/checks.js";
import { Refusal } from "../stream/server.js";
import { linesOf, split, unbulleted, unfenced, unquoted, unwrapped } from "./lists.js";

/** The server's types, by the names that people give them. */
const TYPES = {
	string: "string|str|text",
	integer: "integer|int|whole number",
	number: "number|float|decimal|double",
	date: "date",
	boolean: "boolean|bool|yes ?/ ?no|true ?/ ?false|yes or no|true or false",
	list: "list|array",
};
const TYPE = `(?:${Object.values(TYPES).join("|")})s?`;
const LIST_OF = /^(?:list|array)(?: of |[[<])(\w+)[\]>]?$|^(\w+)\[\]$|^\[["']?(\w+)["']?\]$/i;
/** Between a name and what is said of it, and between a type and a description. */
const [COLON, PAUSE] = [/[:：=]|\s[-–—]\s/, /[,;:]|\s[-–—]\s/];
const COMMA = /[,;，、；\t](?:\s+and\s)?/;
/** In a description, "and" is only a word. */
const AND = new RegExp(`(?<=^[^:]*|:\\s*${TYPE})\\s(?:and|&)\\s`);

/** @param {string} word */
const typeOf = (word) => Object.entries(TYPES).find(([, names]) => new RegExp(`^(?:${names})s?$`, "i").test(word))?.[0];

/** What stands before the first separator or a last bracket, and the rest. @param {string} text @param {RegExp} separator */
function halves(text, { source }) {
	const [, head, after, within] = text.match(new RegExp(`^(.*?)(?:(?:${source})(.*)|\\((.*)\\))?$`, "s")) ?? [];
	return [head.trim(), (after ?? within ?? "").trim()];
}

/** Undefined if the text names no type. @param {string} words @returns {Omit<Field, "name"> | undefined} */
function kindOf(words) {
	const word = unquoted(words).replace(/\?$|^optional | ?(?:\||or) ?(?:null|none)$/gi, "");
	const type = typeOf(word);
	if (type) return { type };
	const item = word.match(LIST_OF)?.slice(1).find(Boolean);
	if (item) return listOf(typeOf(item));
	const listed = word.match(/^(?:one of|enum)\b:?\s*(.+)$|^(\[.+\]|.+\|.+)$/i);
	const options = split(unwrapped((listed?.[1] ?? listed?.[2] ?? "").replace(/^\((.*)\)$/, "$1")), /[,|]|\sor\s/);
	return options.length > 1 ? { type: "enum", enum: options.map(unquoted) } : undefined;
}

/** @param {string | undefined} item */
const listOf = (item) => ({ type: !item || item === "string" ? "list" : `list[${item}]` });

/** A type, a description, or one after the other. @param {string} name @param {string} detail @returns {string | Field} */
function described(name, detail) {
	if (!detail) return name;
	const whole = kindOf(detail);
	if (whole) return { name, ...whole };
	const [head, tail] = halves(detail, PAUSE);
	const kind = tail ? kindOf(head) : undefined;
	return { name, ...kind, description: unquoted(kind ? tail : detail) };
}

/** @param {string} fault */
const refusal = (fault) => new Refusal(fault, { cause: "fields" });

/** As in {"name": "string"}, or in a sample of the answer. @param {[string, any]} entry @returns {string | Field} */
function sampled([name, value]) {
	if (text(value) || value === null) return described(name, value?.trim() ?? "");
	if (object(value) && (text(value.type) || text(value.description) || value.enum)) return { name, ...value };
	if ([value].flat().some(object)) throw refusal(`“${name}” has fields of its own. Name each of those instead.`);
	if (!Array.isArray(value)) return { name, type: typeof value };
	if (value.length > 1 && list(text)(value)) return { name, type: "enum", enum: value };
	return { name, ...listOf(typeOf(text(value[0]) ? value[0] : typeof value[0])) };
}

/** @param {string} item */
function written(item) {
	const [name, detail] = halves(item, COLON);
	return described(unquoted(name).replace(/\.$/, ""), detail);
}

/** A line of its own may hold commas in its description. @param {string} line @param {number} _ @param {string[]} lines */
function itemsIn(line, _, lines) {
	const bare = unbulleted(line).replace(/[,;]$/, "");
	const [[name, detail], items] = [halves(bare, COLON), split(bare, COMMA)];
	const isDescribed = detail && !COMMA.test(name) && !detail.includes(":");
	const hasOwnLine = line !== unbulleted(line) || (lines.length > 1 && !kindOf(halves(detail, PAUSE)[0]));
	if (isDescribed && hasOwnLine) return [bare];
	return lines.length > 1 || /,\s+and\s/.test(bare)
		? items
		: [...items.slice(0, -1), ...split(items.at(-1) ?? "", AND)];
}

/** Throws a `Refusal` that says what is lacking. @param {string} typed @returns {Extraction["fields"]} */
export function fieldsOf(typed) {
	const source = unfenced(typed);
	const json = parseJson(source);
	if (object(json?.properties)) return json;
	if (json === undefined && /^\{[\s\S]*["']properties["']\s*:/.test(source))
		throw refusal("That looks like a JSON Schema, but is not valid JSON.");
	/** @type {(string | Field)[]} */ let fields;
	if (object(json)) fields = Object.entries(json).map(sampled);
	else if (list(isField)(json)) fields = json;
	else if (/^[[{]/.test(unwrapped(source))) throw refusal("Those brackets do not close, or hold no list of fields.");
	else fields = linesOf(unwrapped(source)).flatMap(itemsIn).map(written);
	const distinct = [...new Map(fields.map((field) => [JSON.stringify(field), field])).values()].filter(nameOf);
	if (!distinct.length) throw refusal("Name the fields, such as: name, age: integer");
	return distinct;
}

/** @type {(value: any) => boolean} */
export const isField = (value) => text(value) || text(value?.name);

/** @param {string | Field} field */
export const nameOf = (field) => (typeof field === "string" ? field : field.name);
