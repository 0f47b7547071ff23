/** Builds requests: a first one, and the edits of a run. Each takes the visitor's present settings. */
/** @import { Run } from "../stream/run.js" */
import { denoises } from "../stream/server.js";
import { settings } from "../ui/settings.js";

/** A greedy model would only repeat itself, so further tries sample at these temperatures. */
export const TRIES = [0.7, 1.1, 1.5];
/** Spare tokens: a gap may take twice as many as it replaces, plus these. */
const SPARE_TOKENS = 4;

/** @typedef {Omit<Ask, "messages">} Edit */

/** @param {Model} model */
const canvasMode = (model) => (denoises(model) ? "diffusion" : settings.mode);

/** A task finds its own length. @param {Message[]} messages @param {Task} task @param {Model} model @returns {Ask} */
export function firstAsk(messages, task, model) {
	const ask = { ...settings, messages };
	if (!Object.values(task).some(Boolean)) return ask;
	const sized = { ...ask, ...task, max_tokens: undefined, steps: undefined };
	// The server denoises a noised text everywhere at once, if the model can.
	if (task.noise) return { ...sized, mode: canvasMode(model), block_size: undefined };
	if (!task.canvas && !task.template) return { ...sized, tolerance: undefined };
	if (model.shapes || !task.template) return { ...sized, mode: canvasMode(model) };
	// This model cannot find a gap's length, so each underscore after the second is a slot.
	const parts = task.template.split(/ *(_{3,})/);
	const canvas = parts.flatMap((part, index) => (index % 2 ? Array(part.length - 2).fill(null) : [part]));
	return { ...sized, mode: "diffusion", template: undefined, canvas };
}

/** Whether the chats are the same, once cleaned as the server cleans them. @param {Message[][]} chats */
export const areSame = (...chats) =>
	new Set(chats.map((chat) => JSON.stringify(chat.map(({ content }) => content.normalize().trim())))).size === 1;

/** Whether `run` has answered this request, whatever the seed. @param {Run} run @param {Ask} ask @param {Model} model */
export function hasAnswered(run, { messages, seed, ...fields }, model) {
	/** @type {Ask & Record<string, any>} */ const before = run.sent ?? run.ask;
	/** @param {[string, unknown]} field */
	const isSame = ([name, value]) => value === undefined || JSON.stringify(value) === JSON.stringify(before[name]);
	const isOwn = run.done && !run.origin && run.first?.model === model.model;
	return isOwn && areSame(messages, before.messages) && Object.entries(fields).every(isSame);
}

/** @template {Edit} Tried @param {Tried} ask @param {number} tries Earlier ones. @returns {Tried} */
export function anotherTry(ask, tries = 0) {
	return { ...ask, temperature: tries ? Math.max(ask.temperature ?? 0, TRIES[tries]) : ask.temperature || TRIES[0] };
}

/** @param {Selected} selected */
export const splitsTokens = ({ before, after }) => Boolean((before + after).trim());

/** Everything outside the selection stays. @param {Run} run @param {Selected} selected @param {Model} model */
export function remask(run, selected, model) {
	const { tokens } = run.latest;
	let [first, last] = [selected.slots[0], selected.slots[selected.slots.length - 1]];
	// The slots of a split character are empty, but for the one that completes it.
	while (tokens[first - 1] === "") first--;
	const used = usedSlots(run, model);
	const [before, after] = [used.filter((slot) => slot < first), used.filter((slot) => slot > last)];
	const old = used.filter((slot) => slot >= first && slot <= last);
	const max_tokens = gapRoom(old.length, before.length + after.length, model);
	// Left to itself, a gap is as short as it can be.
	const gap = { min_tokens: Math.ceil(old.length / 2), max_tokens };
	const isGap = model.shapes && max_tokens >= old.length;
	/** @type {CanvasItem[]} */ let canvas;
	if (isGap && !splitsTokens(selected)) {
		// The server keeps the white space that these tokens begin and end with.
		const replaces = idsOf(run, old).filter(Number.isInteger);
		canvas = [...idsOf(run, before), { replaces, ...gap }, ...idsOf(run, after)];
	} else if (!isGap && !selected.after && /^ ?$/.test(selected.before) && !/\s$/.test(tokens[first - 1] ?? "")) {
		// A mask writes its own space between words.
		canvas = [...idsOf(run, before), ...old.map(() => null), ...idsOf(run, after)];
	} else {
		const middle = isGap ? [{ ...gap, ...linesIf(run, old) }] : old.map(() => null);
		const [left, right] = [before, after].map((slots) => slots.map((slot) => tokens[slot]));
		canvas = joined([...left, selected.before, ...middle, selected.after, ...right]);
	}
	return anotherTry(onCanvas(canvas, canvas.every(isSlot) ? canvas.length : undefined, model));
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
	const start = canvas.slice(0, canvas.findLastIndex(Number.isInteger) + 1);
	if (!run.closed) return onCanvas(start, run.latest.tokens.length, model);
	if (!run.hasGaps) return onCanvas(canvas, canvas.length, model);
	// A re-mask of the last words has no text to lead up to, so the model writes on until it ends.
	const endsAnswer = run.origin && !run.origin.task?.template && used[start.length - 1] === slot;
	if (endsAnswer) return onCanvas(start, longer(run, start.length, model), model);
	// The new token may need more or fewer after it than the old one had, so each stretch of masks is a gap again.
	/** @param {number} from */
	const masksFrom = (from) =>
		used.slice(
			from,
			[...canvas, 0].findIndex((item, at) => at >= from && item !== null),
		);
	const room = Math.max(1, gapRoom(masksFrom(used.indexOf(slot) + 1).length + SPARE_TOKENS, canvas.length, model));
	/** @type {(item: number | null, at: number) => CanvasItem[]} */
	const withGaps = (item, at) => {
		const rest = masksFrom(at + 1);
		if (item === null) return at ? [] : [{}];
		if (used[at] === slot) return [item, { min_tokens: 0, max_tokens: room, ...linesIf(run, rest) }];
		return rest.length ? [item, { replaces: idsOf(run, rest).filter(Number.isInteger) }] : [item];
	};
	return onCanvas(canvas.flatMap(withGaps), undefined, model);
}

/** The edit that continues an answer, or undefined if there is no room. @param {Run} run @param {Model} model */
export function goOn(run, model) {
	const canvas = idsOf(run, usedSlots(run, model));
	const length = longer(run, canvas.length, model);
	return length > canvas.length ? onCanvas(canvas, length, model) : undefined;
}

/** Room for a whole answer after so many slots. @param {Run} run @param {number} length @param {Model} model */
function longer({ done }, length, { limits, defaults, max_model_len }) {
	const most = Math.min(limits.max_tokens[1], max_model_len - (done?.usage.prompt_tokens ?? 0));
	return Math.min(most, length + Math.max(settings.max_tokens, defaults.max_tokens));
}

/** @param {number} replaced @param {number} kept @param {Model} model */
const gapRoom = (replaced, kept, { limits }) => Math.min(2 * replaced + SPARE_TOKENS, limits.max_tokens[1] - kept - 1);

/** A gap stays on one line, unless these slots did not. @param {Run} run @param {number[]} slots */
const linesIf = (run, slots) =>
	slots.some((slot) => run.latest.tokens[slot]?.includes("\n")) ? { regex: "(?s:.+)" } : undefined;

/** The ids of the used slots: those that a gap left unused hold `mask_id`. @param {Run} run @param {Model} model */
function usedSlots({ latest, done, length }, { mask_id }) {
	const slots = (latest.ids ?? []).flatMap((id, slot) => (id === mask_id ? [] : [slot]));
	return done ? slots.slice(0, done.usage.completion_tokens) : slots.filter((slot) => slot < length);
}

/** @param {Run} run @param {number[]} slots */
const idsOf = (run, slots) => slots.map((slot) => run.latest.ids?.[slot] ?? null);

/** @param {CanvasItem} item */
const isSlot = (item) => item === null || typeof item === "number";

/** With neighbouring texts as one, for the server to tokenise anew. @param {CanvasItem[]} items */
function joined(items) {
	/** @type {CanvasItem[]} */ const canvas = [];
	for (const item of items) {
		const joins = typeof item === "string" && typeof canvas.at(-1) === "string";
		if (item !== "") canvas.push(joins ? `${canvas.pop()}${item}` : item);
	}
	return canvas;
}

/** The settings for another length, with the same steps per token. @param {CanvasItem[]} canvas @param {number | undefined} length @param {Model} model @returns {Edit} */
function onCanvas(canvas, length, model) {
	const scaled = settings.mode === "diffusion" && length && Math.ceil((length * settings.steps) / settings.max_tokens);
	const steps = scaled ? Math.min(scaled, model.limits.steps[1]) : undefined;
	return { ...settings, mode: canvasMode(model), canvas, max_tokens: length, steps };
}
