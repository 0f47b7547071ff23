/** Builds requests: a first one from the settings, and the follow-ups to a run. */
/** @import { Run } from "./run.js" */
import { denoises } from "./server.js";

/** A greedy model would only repeat itself, so further tries sample at these temperatures. */
export const TRIES = [0.7, 1.1, 1.5];
/** A gap may take twice the tokens that it replaces, and these. */
const SPARE_TOKENS = 4;

/** @param {Ask} ask @param {Model} model */
const canvasMode = (ask, model) => (denoises(model) ? "diffusion" : ask.mode);

/** A task finds its own length. @param {Ask} ask @param {Task} task @param {Model} model @returns {Ask} */
export function withTask(ask, task, model) {
	if (!Object.values(task).some(Boolean)) return ask;
	const sized = { ...ask, ...task, max_tokens: undefined, steps: undefined };
	if (!task.canvas && !task.template) return { ...sized, tolerance: undefined };
	if (model.shapes || !task.template) return { ...sized, mode: canvasMode(ask, model) };
	// This model cannot find a gap's length, so each underscore after the second is a slot.
	const parts = task.template.split(/ *(_{3,})/);
	const canvas = parts.flatMap((part, index) => (index % 2 ? Array(part.length - 2).fill(null) : [part]));
	return { ...sized, mode: "diffusion", template: undefined, canvas };
}

/** @param {Ask} ask @returns {Ask} */
export function anotherTry(ask, tries = 0) {
	const temperature = tries ? Math.max(ask.temperature ?? 0, TRIES[tries]) : ask.temperature || TRIES[0];
	return { ...ask, seed: undefined, temperature };
}

/** @param {Run} run @param {number[]} slots In order. @param {number} tries Earlier ones. @param {Model} model */
export function remask(run, slots, tries, model) {
	const { tokens } = run.latest;
	let [first, last] = [slots[0], slots[slots.length - 1]];
	// The slots of a split character are empty, but for the one that completes it.
	while (tokens[first - 1] === "") first--;
	const used = usedSlots(run, model);
	const [before, after] = [used.filter((slot) => slot < first), used.filter((slot) => slot > last)];
	const kept = before.length + after.length;
	const old = used.length - kept;
	const max_tokens = Math.min(2 * old + SPARE_TOKENS, model.limits.max_tokens[1] - kept - 1);
	const lines = /\n/.test(tokens.slice(first, last + 1).join(""));
	// Left to itself, a gap is as short as it can be.
	const gap = { min_tokens: Math.ceil(old / 2), max_tokens, ...(lines && { regex: "(?s:.+)" }) };
	const middle = model.shapes && max_tokens >= old ? [gap] : Array(old).fill(null);
	const canvas = [...idsOf(run, before), ...middle, ...idsOf(run, after)];
	return onCanvas(anotherTry(run.ask, tries), canvas, middle[0] ? undefined : canvas.length, model);
}

/**
 * Goes back to the step that revealed `slot` and reveals `id` instead. What the model knew then stays, on either side.
 * In a verified run, what stood right of a mask was only a draft, so there the text up to `slot` stays.
 * @param {Run} run @param {number} slot @param {number} id @param {Model} model
 */
export function choose(run, slot, id, model) {
	const stepOf = (/** @type {number} */ slot) => run.reveals[slot]?.step ?? 0;
	const isVerified = run.ask.tolerance && !run.closed;
	const known = (/** @type {number} */ other) =>
		isVerified ? other < slot || run.isFixed(other) : stepOf(other) < stepOf(slot) + Number(other < slot);
	const used = usedSlots(run, model);
	const canvas = idsOf(run, used).map((kept, at) => (used[at] === slot ? id : known(used[at]) ? kept : null));
	if (run.closed) return onCanvas(run.ask, canvas, canvas.length, model);
	const start = canvas.slice(0, canvas.findLastIndex(Number.isInteger) + 1);
	return onCanvas(run.ask, start, run.latest.tokens.length, model);
}

/** Nothing if there is no room. @param {Run} run @param {Model} model */
export function goOn(run, model) {
	const canvas = idsOf(run, usedSlots(run, model));
	const length = Math.min(model.limits.max_tokens[1], canvas.length + model.defaults.max_tokens);
	return length > canvas.length ? onCanvas(run.ask, canvas, length, model) : undefined;
}

/** Those that a gap left unused hold `mask_id`. @param {Run} run @param {Model} model */
function usedSlots({ latest, done, length }, { mask_id }) {
	const slots = (latest.ids ?? []).flatMap((id, slot) => (id === mask_id ? [] : [slot]));
	return done ? slots.slice(0, done.usage.completion_tokens) : slots.filter((slot) => slot < length);
}

/** @param {Run} run @param {number[]} slots */
const idsOf = (run, slots) => slots.map((slot) => run.latest.ids?.[slot] ?? null);

/**
 * Keeps the steps a token as they were.
 * @param {Ask} ask @param {CanvasItem[]} canvas @param {number | undefined} length @param {Model} model @returns {Ask}
 */
function onCanvas(ask, canvas, length, model) {
	const diffusing = ask.mode === "diffusion" && length && ask.steps && ask.max_tokens;
	const scaled = diffusing && Math.ceil((length * Number(ask.steps)) / Number(ask.max_tokens));
	const steps = scaled ? Math.min(scaled, model.limits.steps[1]) : undefined;
	const mode = canvasMode(ask, model);
	return { ...ask, mode, template: undefined, closed: undefined, canvas, max_tokens: length, steps };
}
