/** Saved runs: the NDJSON stream itself, format 1. */
/** @import { Check } from "./checks.js" */

import { Run } from "../stream/run.js";
import { list, number, optional, parseObject, text } from "./checks.js";

const FORMAT = 1;
const MAX_SLOTS = 8192;
const PACKED_FROM = 50_000;
export const UNFINISHED = { code: "unfinished", error: "This saved run ends before the answer does." };

/** @type {Check} */ const message = (value) => text(value?.role) && text(value.content);
/** @type {Check} */ const alternative = (value) => number(value?.id) && text(value.token) && number(value.probability);
/** @type {Check} */ export const isChat = (value) => list(message)(value) && value.length > 0;
/** @type {Check} */ export const isCanvas = optional(
	list(optional((value) => text(value) || number(value) || value.constructor === Object)),
);

/** @type {Check} */ const task = (value) =>
	isCanvas(value.canvas) && optional(text)(value.template) && optional(number)(value.noise);
/** @type {Check} */ export const isOrigin = (value) =>
	typeof value?.cutOff === "boolean" && optional(list(number))(value.kept) && optional(task)(value.task) && !value.text;

/** The fields that the page reads from a line of this kind. @param {object} line @param {number} slots */
function fields(line, slots) {
	/** @type {Check} */ const slot = (value) => Number.isInteger(value) && value >= 0 && value < slots;
	/** @type {Record<string, Check>} */
	const done = {
		text,
		usage: (value) => number(value?.completion_tokens) && number(value.passes),
		timing: (value) => number(value?.total_ms),
	};
	/** @type {Record<string, Check>} */
	const frame = {
		step: number,
		tokens: (value) => list(optional(text))(value) && value.length === slots && slots <= MAX_SLOTS,
		revealed: (value) => list(slot)(value) && new Set(value).size === value.length,
		corrected: optional(list(slot)),
		block: (value) => value === undefined || (list(number)(value) && value.length === 2),
		ms: optional(number),
		reasoning_tokens: optional(number),
		ids: optional(list(optional(number))),
		confidence: optional(list(optional(number))),
		guesses: optional(list(optional(text))),
		alternatives: optional((value) => Object.values(value).every(list(alternative))),
		...("format" in line && {
			model: text,
			messages: isChat,
			settings: (value) => number(value?.max_tokens),
			seed: Number.isFinite,
			canvas: isCanvas,
			noise: optional(number),
			original: optional(list(optional(text))),
			template: optional(text),
		}),
	};
	return "done" in line ? done : "error" in line ? { error: text } : frame;
}

/** Throws an error that names the cause. @param {string} content @param {Edited} [origin] */
export function parseRun(content, origin) {
	const run = new Run({ messages: [] }, origin);
	const sources = content.split(/\r\n?|\n/);
	for (const [index, source] of sources.entries()) {
		if (!source.trim()) continue;
		const where = `line ${index + 1}`;
		const line = parseObject(source);
		// A download that was interrupted ends within a line.
		if (!line && run.first && !run.ended && index === sources.length - 1 && source.startsWith("{")) break;
		if (!line) throw new Error(`${where} is not a JSON object in UTF-8`);
		if (run.ended || (run.frames.length > 1 && "format" in line)) throw new Error(`${where} follows the run's end`);
		if (!run.first && text(line.error)) throw new Error(`it holds only the server's refusal: ${line.error}`);
		if (!run.first && !("format" in line && "step" in line)) throw new Error(`${where} is not a run's first frame`);
		if ("format" in line && line.format !== FORMAT) {
			throw new Error(`it has format ${JSON.stringify(line.format)}, and this page reads format ${FORMAT}`);
		}
		if (run.frames.length > 1 && line.step < run.latest.step) throw new Error(`${where} is out of order`);
		/** @type {any} */ const whole = run.whole(line);
		for (const [name, check] of Object.entries(fields(line, (run.first ?? line).tokens?.length))) {
			if (!check(whole[name])) throw new Error(`${where} has no valid "${name}"`);
		}
		run.add(line);
	}
	if (!run.first) throw new Error("it is empty");
	if (!run.ended) run.add(UNFINISHED);
	if ("edit" in run.first && isOrigin(run.first.edit)) run.origin ??= /** @type {Edited} */ (run.first.edit);
	return run;
}

/** An edit tells its origin in the first frame. @param {Run} run */
export const savedRun = ({ lines: [first, ...rest], sharedOrigin }) =>
	ndjson([{ ...first, edit: sharedOrigin }, ...rest]);

/** @typedef {{ lines?: string, packed?: string }} StoredLines */
/** @type {WeakMap<Run, StoredLines>} */
const stored = new WeakMap();

/** With only the slots that changed, as a live run has it. @param {Frame} frame @param {Frame} before */
function asDelta(frame, before) {
	const { tokens, ids, confidence, guesses, ...rest } = frame;
	const lists = Object.entries({ tokens, ids, confidence, guesses }).filter(([, entries]) => entries);
	/** @type {(name: string, entries: unknown[]) => [number, unknown][]} */
	const changes = (name, entries) =>
		[...entries.entries()].filter(([slot, entry]) => entry !== before[/** @type {BySlot} */ (name)]?.[slot]);
	return {
		...rest,
		changed: Object.fromEntries(
			lists.map(([name, entries]) => [name, Object.fromEntries(changes(name, entries ?? []))]),
		),
	};
}

/** Packs an ended run for the browser's storage, which a few long unpacked runs would fill. @param {Run} run */
export function storedLines(run) {
	if (!stored.has(run)) {
		const lines = ndjson(
			run.lines.map((line, index) => (index && "tokens" in line ? asDelta(line, run.frames[index - 1]) : line)),
		);
		stored.set(run, lines.length < PACKED_FROM ? { lines } : { packed: LZString.compressToUTF16(lines) });
	}
	return stored.get(run);
}

/** @param {StoredLines & { origin?: Edited }} record */
export const parseStored = ({ lines, packed = "", origin }) =>
	parseRun(lines ?? LZString.decompressFromUTF16(packed), origin);

/** @param {unknown[]} lines */
const ndjson = (lines) => lines.map((line) => `${JSON.stringify(line)}\n`).join("");
