/** Builds requests: a fill from typed gaps, and the follow-ups to a run. */
/** @import { Run } from "./run.js" */

/** A greedy model would only repeat itself, so a second try samples at this temperature. */
const SECOND_TRY_TEMPERATURE = 0.7;

/**
 * Three underscores are one mask, and each further one adds another. The space before a gap belongs to the hidden word.
 * @param {string} text @returns {CanvasItem[]}
 */
export function parseGaps(text) {
	const parts = text.trim().split(/[^\S\n]*(_{3,})/);
	return parts.flatMap((part, index) => (index % 2 ? Array(part.length - 2).fill(null) : part ? [part] : []));
}

/** The canvas sets the length, unless it ends in a gap. @param {Ask} ask @param {CanvasItem[]} canvas @param {Model} model */
export function fill(ask, canvas, model) {
	const open = canvas.at(-1) === null;
	// No token is shorter than a byte.
	const longest = new Blob(canvas.map((item) => String(item ?? "_"))).size;
	const length = Math.min(model.limits.max_tokens[1], Math.max(ask.max_tokens ?? 0, longest + 1));
	return onCanvas(ask, canvas, open ? length : undefined, model);
}

/** @param {Ask} ask @returns {Ask} */
export const secondTry = (ask) => ({ ...ask, seed: undefined, temperature: ask.temperature || SECOND_TRY_TEMPERATURE });

/** @param {Run} run @param {number[]} slots Neighbours, in order. @param {Model} model */
export function remask(run, slots, model) {
	const { tokens } = run.latest;
	let [first, last] = [slots[0], slots[slots.length - 1]];
	// The slots of a split character are empty, but for the one that completes it.
	while (tokens[first - 1] === "") first--;
	const canvas = answerIds(run).map((id, slot) => (slot >= first && slot <= last ? null : id));
	return onCanvas(secondTry(run.ask), canvas, canvas.length, model);
}

/**
 * Goes back to the step that revealed `slot` and reveals `id` instead. What the model knew then stays, on either side.
 * @param {Run} run @param {number} slot @param {number} id @param {Model} model
 */
export function choose(run, slot, id, model) {
	const stepOf = (/** @type {number} */ slot) => run.reveals[slot]?.step ?? 0;
	const known = (/** @type {number} */ other) => stepOf(other) < stepOf(slot) + Number(other < slot);
	const canvas = answerIds(run).map((kept, other) => (known(other) ? kept : null));
	canvas[slot] = id;
	const length = run.latest.tokens.length;
	return onCanvas(
		run.ask,
		run.closed ? canvas : canvas.slice(0, canvas.findLastIndex(Number.isInteger) + 1),
		length,
		model,
	);
}

/** @param {Run} run @param {Model} model */
export function goOn(run, model) {
	const length = Math.min(model.limits.max_tokens[1], run.latest.tokens.length + model.defaults.max_tokens);
	return onCanvas(run.ask, answerIds(run), length, model);
}

/** @param {Run} run */
const answerIds = (run) => run.latest.ids?.slice(0, run.done?.usage.completion_tokens ?? run.length) ?? [];

/**
 * Keeps the steps a token as they were.
 * @param {Ask} ask @param {CanvasItem[]} canvas @param {number | undefined} length @param {Model} model @returns {Ask}
 */
function onCanvas(ask, canvas, length, model) {
	const diffusing = ask.mode === "diffusion" && length && ask.steps && ask.max_tokens;
	const scaled = diffusing && Math.ceil((length * Number(ask.steps)) / Number(ask.max_tokens));
	const steps = scaled ? Math.min(scaled, model.limits.steps[1]) : undefined;
	return { ...ask, mode: "diffusion", canvas, max_tokens: length, steps };
}
