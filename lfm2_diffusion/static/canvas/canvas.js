/** @import { Run } from "../stream/run.js" */
import { clamp, element } from "../ui/dom.js";

/** The width of a mask whose token is not known yet, in characters. */
const BLANK_WIDTH = 6;
/** Most of a canvas is only room, so this many masks are shown past the block and the last word. */
export const SLOTS_AHEAD = 16;

/**
 * Where the token that frame `index` has in a slot lies on a colour scale, from 0 to 1.
 * @param {Run} run @param {number} slot @param {number} index @param {string} scale
 */
export function level(run, slot, index, scale) {
	const frame = run.revealOf(slot, index);
	if (scale === "order") return frame && (frame.step - 1) / Math.max(1, run.latest.step - 1);
	return scale === "confidence" ? (frame?.confidence?.[slot] ?? undefined) : undefined;
}

/**
 * Draws a frame as running text. A guess never takes room of its own. A mask is exactly as wide as the token that was
 * taken back from it, or else as the one that has already arrived, so words come and go in place.
 */
export class Canvas {
	node = element("div", "canvas");
	/** The visible part of each slot, without its leading space. @type {HTMLElement[]} */ slots = [];
	/** The frame on show. @type {Frame | undefined} */ frame;
	/** Otherwise a thought is folded away once the answer has begun. */ showsThought = false;
	/** @type {string[]} */ #drawn = [];

	/** @param {Run} run */
	constructor(run) {
		this.run = run;
		// The browser would play it again whenever the node comes back into the page.
		this.node.onanimationend = ({ target, animationName }) => {
			if (animationName === "lift") /** @type {Element} */ (target).classList.add("seen");
		};
	}

	/** @param {number} index @param {boolean} settled The end has been seen, so unused slots are left out. */
	draw(index, settled, scale = "plain") {
		const { run, slots } = this;
		const frame = run.frames[index];
		if (!frame) return;
		this.frame = frame;
		const [start, stop] = frame.block ?? [0, 0];
		const lastWord = run.lastWords[index];
		const reached = Math.max(stop, lastWord + 1) + SLOTS_AHEAD;
		// A replay keeps the finished answer's layout, in which the slots that it has not reached are unseen.
		const length = settled ? run.length : Math.min(frame.tokens.length, reached);
		const last = run.ended && frame === run.latest;
		const changed = new Set(run.changed);
		for (let slot = slots.length; slot < length; slot++) {
			slots.push(element("span"));
			slots[slot].dataset.slot = String(slot);
			this.node.append("", slots[slot]);
		}
		while (slots.length > length) {
			slots.at(-1)?.previousSibling?.remove();
			slots.pop()?.remove();
		}
		this.#drawn.length = length;
		const known = settled || run.ask.canvas || run.hasGaps ? length : stop;
		for (let slot = 0; slot < length; slot++) {
			const isThought = slot < (frame.reasoning_tokens ?? 0);
			const isFolded = isThought && !this.showsThought && (settled || (frame.reasoning_tokens ?? 0) <= lastWord);
			const token = isFolded ? "" : frame.tokens[slot];
			const active = !last && slot >= start && slot < stop;
			const [gone, coming] = token === null ? run.around(slot, index) : [];
			// Past the last word of a sliding block, a narrow mask can widen for its guess.
			const widens = run.ask.tolerance && active && slot > lastWord && /^.{0,5}$/.test(coming ?? "");
			const room = token ?? gone ?? ((slot < known && !widens && coming) || null);
			const kind = token === null ? "mask" : run.isFixed(slot) ? "fixed" : "token";
			const guessed = token === null ? frame.guesses?.[slot] : null;
			const guess = guessed == null ? "" : guessed.replaceAll("\n", "↵").trim() || "·";
			const tint = token === null ? undefined : level(run, slot, index, scale);
			const was = token === null || isFolded ? gone : run.replaced(slot, index);
			const drawn = JSON.stringify([
				kind,
				active,
				room,
				guess,
				tint,
				was,
				changed.has(slot),
				slot >= reached,
				isThought,
			]);
			if (drawn !== this.#drawn[slot]) {
				this.#drawSlot(slot, kind, active, room, guess, tint);
				slots[slot].classList.toggle("corrected", token !== null && was !== undefined);
				slots[slot].classList.toggle("remasked", gone !== undefined);
				slots[slot].classList.toggle("changed", token !== null && changed.has(slot));
				slots[slot].classList.toggle("thought", isThought);
				const isRestored = token !== null && run.lost(slot) !== undefined;
				slots[slot].classList.toggle("back", isRestored && run.cameBack(slot, frame));
				slots[slot].classList.toggle("other", isRestored && !run.cameBack(slot, frame));
				if (slots[slot].dataset.was !== (was?.trim() ?? "")) slots[slot].classList.remove("seen");
				slots[slot].classList.toggle("far", slot >= reached);
				slots[slot].dataset.was = was?.trim() ?? "";
			}
			this.#drawn[slot] = drawn;
		}
	}

	/**
	 * @param {number} slot @param {string} kind @param {boolean} active
	 * @param {string | null} room The text that sets its width. @param {string} guess @param {number} [tint]
	 */
	#drawSlot(slot, kind, active, room, guess, tint) {
		const node = this.slots[slot];
		const word = room?.trimStart() ?? "";
		const space = room === null ? " " : room.slice(0, room.length - word.length);
		/** @type {Text} */ (node.previousSibling).data = slot || space !== " " ? space : "";
		node.textContent = kind === "mask" ? "" : word;
		node.classList.remove("mask", "fixed", "token");
		node.classList.add(kind);
		node.classList.toggle("active", active);
		node.classList.toggle("blank", room === null);
		node.classList.toggle("tinted", tint !== undefined);
		Object.assign(node.dataset, { room: word, guess });
		const width = room === null ? BLANK_WIDTH : word.length;
		node.style.setProperty("--fit", String(clamp(width / (guess.length || 1), 0.7, 1)));
		node.style.setProperty("--level", String(tint ?? 0));
	}

	/** Where the frame on show is being written: the last slot of its block that is drawn. */
	get front() {
		const [start = 0, stop = 0] = this.frame?.block ?? [];
		return this.slots.slice(0, Math.max(stop, start + 1)).findLast((slot) => slot.offsetHeight);
	}

	/** What the visitor has selected, if that is more than white space. @returns {Selected | undefined} */
	selected() {
		const selection = getSelection();
		if (!selection?.rangeCount || selection.isCollapsed) return undefined;
		const range = selection.getRangeAt(0);
		if (!range.intersectsNode(this.node)) return undefined;
		const parts = this.slots.flatMap((node, slot) => {
			const text = /** @type {Text | null} */ (node.firstChild);
			if (!text || !range.intersectsNode(text)) return [];
			const from = range.startContainer === text ? range.startOffset : 0;
			const to = range.endContainer === text ? range.endOffset : text.length;
			const words = text.data.slice(from, to);
			// The space that a token begins with is not in its node.
			const token = this.frame?.tokens[slot] ?? "";
			const start = token.length - text.length + to - words.trimStart().length;
			return words.trim()
				? [{ slot, before: token.slice(0, start), after: token.slice(start + words.trim().length) }]
				: [];
		});
		if (!parts.length) return undefined;
		return { slots: parts.map(({ slot }) => slot), before: parts[0].before, after: parts[parts.length - 1].after };
	}
}
