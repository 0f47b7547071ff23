/** An edit writes out white space that the server trimmed off the answer before it. An indent stays. */
const LEAD = /^(?:\s*\n)?(?=[ \t]{2,}\S|\t\S)|^\s*/;
const WITHIN_WORD = /^[\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}\d]{2}$/u;

/** One request, the answer that it edits, and everything the server said about it. */
export class Run {
	/** The server's lines, unchanged. @type {(Line | Delta)[]} */ lines = [];
	/** @type {FirstFrame | undefined} */ first;
	/** @type {Frame[]} */ frames = [];
	/** @type {Done | undefined} */ done;
	/** @type {Failure | undefined} */ failure;
	/** By slot, the frame that revealed it. @type {(Frame | undefined)[]} */ reveals = [];
	/** By slot, the indices of the frames that revealed it. @type {number[][]} */ #revealedAt = [];
	/** By frame, the last slot that has shown a word so far. @type {number[]} */ lastWords = [];
	/** What the run is waiting for. */ status = "";
	/** How this tab made its request, so that Retry can repeat it. @type {Build | undefined} */ build;
	/** That request, before the server settled its settings. @type {Ask | undefined} */ sent;
	/** It is stopped once so many tokens have been revealed. @type {number | undefined} */ until;
	onchange = () => {};

	/** @param {Ask} ask @param {Edited} [origin] The answer that it edits. */
	constructor(ask, origin) {
		this.ask = ask;
		this.origin = origin;
	}

	/** @param {Line | Delta} given */
	add(given) {
		const line = this.whole(given);
		if ("done" in line) this.done = line;
		else if ("error" in line) this.failure = line;
		else if ("format" in line) {
			const { messages, settings, seed, prediction } = line;
			this.ask = { ...settings, messages, seed, prediction, ...shapeOf(line) };
			this.first = line;
			this.frames = [line];
			this.lastWords = [line.tokens.findLastIndex(Boolean)];
			this.lines = [];
		} else {
			for (const slot of line.revealed) {
				this.reveals[slot] = line;
				this.#revealedAt[slot] = [...(this.#revealedAt[slot] ?? []), this.frames.length];
			}
			this.lastWords.push(Math.max(this.lastWords.at(-1) ?? -1, line.tokens.findLastIndex(Boolean)));
			this.frames.push(line);
		}
		this.lines.push(given);
		this.onchange();
	}

	/** A frame with every slot, from one with those that changed. @param {Line | Delta} line @returns {Line} */
	whole(line) {
		if (!("changed" in line)) return line;
		const { changed, ...fields } = line;
		const names = /** @type {BySlot[]} */ (Object.keys(changed ?? {}));
		const slots = names.map((name) => [name, Object.assign([...(this.latest?.[name] ?? [])], changed[name])]);
		return /** @type {Frame} */ ({ ...fields, ...Object.fromEntries(slots) });
	}

	/** @param {string} status */
	wait(status) {
		if (status === this.status) return;
		this.status = status;
		this.onchange();
	}

	get ended() {
		return Boolean(this.done ?? this.failure);
	}

	/** It failed, and was neither stopped nor saved that way. */
	get broke() {
		return Boolean(this.failure && !["stopped", "unfinished"].includes(this.failure.code));
	}

	get latest() {
		return this.frames[this.frames.length - 1];
	}

	/** The answer. In an unfinished one, an ellipsis stands for masks between words. */
	get text() {
		if (this.done) return this.done.text.replace(LEAD, "").trimEnd();
		const tokens = this.latest?.tokens.slice(this.thought, this.latest.tokens.findLastIndex(Boolean) + 1) ?? [];
		const shown = tokens.map((token, slot) => token ?? (tokens[slot - 1] === null ? "" : " …"));
		return shown.join("").trim();
	}

	/** How many slots at the start hold a thought, which is no part of the answer. */
	get thought() {
		return this.latest?.reasoning_tokens ?? 0;
	}

	/** How many slots the answer takes: all of them until it has ended. */
	get length() {
		const tokens = this.latest?.tokens ?? [];
		return this.ended ? tokens.findLastIndex(Boolean) + 1 : tokens.length;
	}

	/** How many of its steps have no frame. */
	get missing() {
		const steps = new Set(this.frames.map(({ step }) => step));
		return Math.max(0, (this.done?.usage.passes ?? this.latest?.step ?? -1) + 1 - steps.size);
	}

	/** The frame that revealed the token that frame `index` has there. @param {number} slot @param {number} index */
	revealOf(slot, index) {
		const at = this.#revealedAt[slot]?.findLast((at) => at <= index);
		return at ? this.frames[at] : undefined;
	}

	/** The slots that it revealed, less those that a gap left unused. @param {Frame} frame */
	writtenIn({ revealed, tokens, alternatives }) {
		return this.hasGaps ? revealed.filter((slot) => tokens[slot] !== "" || alternatives?.[slot]?.length) : revealed;
	}

	/** The token that a correction up to frame `index` has replaced. @param {number} slot @param {number} index */
	replaced(slot, index) {
		const at = this.#revealedAt[slot]?.findLast((at) => at <= index);
		return at && this.frames[at].corrected?.includes(slot)
			? (this.frames[at - 1].tokens[slot] ?? undefined)
			: undefined;
	}

	/** The last token that a slot showed before frame `index`, and the next. @param {number} slot @param {number} index */
	around(slot, index) {
		const all = this.#revealedAt[slot] ?? [];
		const nearest = [all.findLast((at) => at < index), all.find((at) => at > index)];
		return nearest.map((at) => (at && this.frames[at].tokens[slot]) || undefined);
	}

	/** @param {number} slot */
	isFixed(slot) {
		return typeof this.first?.tokens[slot] === "string";
	}

	/** What stood in a slot before noise masked it. @param {number} slot */
	lost(slot) {
		return this.isFixed(slot) ? undefined : (this.first?.original?.[slot] ?? undefined);
	}

	/** @param {number} slot @param {Frame} frame */
	cameBack(slot, { tokens }) {
		return tokens[slot]?.trim() === this.lost(slot)?.trim();
	}

	/** How many tokens its frames have revealed. A link to a stopped run stops there too. */
	get revealedCount() {
		return this.frames.reduce((sum, { revealed }) => sum + revealed.length, 0);
	}

	/** How much at its start and its end a finished edit left as it was. @returns {[number, number] | undefined} */
	get kept() {
		const [now, was] = [this.text, this.origin?.text];
		if (!this.done) return undefined;
		if (was === undefined) return this.origin?.kept;
		const most = Math.min(now.length, was.length);
		let [head, tail] = [0, 0];
		while (head < most && now[head] === was[head]) head++;
		while (head + tail < most && now.at(-1 - tail) === was.at(-1 - tail)) tail++;
		return [head, tail];
	}

	/** The slots from an edit's first changed word to its last. If it only deleted, those on either side. */
	get changed() {
		const { kept, done, text } = this;
		if (!kept || !done || text === this.origin?.text) return [];
		const [start, stop] = [kept[0], text.length - kept[1]];
		let end = -done.text.indexOf(text) - this.latest.tokens.slice(0, this.thought).join("").length;
		/** @type {{ slots: number[], start: number, end: number }[]} */ const words = [];
		for (const [slot, token] of this.latest.tokens.entries()) {
			const [last, at] = [words.at(-1), end];
			end += token?.length ?? 0;
			if (last?.end === at && token && WITHIN_WORD.test(text.slice(at - 1, at + 1)))
				Object.assign(last, { slots: [...last.slots, slot], end });
			else if (token?.trim()) words.push({ slots: [slot], start: end - token.trimStart().length, end });
		}
		const within = words.filter((word) => word.end > start && word.start < stop);
		const beside = [words.findLast((word) => word.end <= start), words.find((word) => word.start >= stop)];
		return (within.length ? within : beside).flatMap((word) => word?.slots ?? []);
	}

	get changedNothing() {
		return Boolean(this.done) && this.text === this.origin?.text && this.cutOff === this.origin.cutOff;
	}

	/** Its origin as others get it: without the old text, which the visitor may have meant to be rid of. */
	get sharedOrigin() {
		return this.origin && { kept: this.kept, cutOff: this.origin.cutOff, task: this.origin.task };
	}

	get hasGaps() {
		return Boolean(this.ask.template || this.ask.canvas?.some((item) => item?.constructor === Object));
	}

	/** A grammar holds the answer. */
	get shaped() {
		return Boolean(this.ask.response_format || this.ask.structured_outputs);
	}

	/** The canvas was given in full, so the answer ends at its last slot by design. */
	get closed() {
		const slots = this.first?.tokens.length ?? 0;
		return this.hasGaps || Boolean(this.ask.noise) || this.ask.canvas?.length === slots || this.isFixed(slots - 1);
	}

	/** An edit within an answer that was cut off leaves it so, unless it has ended the last sentence. */
	get cutOff() {
		if (!this.done || !this.closed) return this.done?.finish_reason === "length";
		return Boolean(this.origin?.cutOff) && !(this.kept?.[1] === 0 && /[.!?]["”')]*$/.test(this.text));
	}

	/** Measured by the server, whatever the playback shows. Fixed slots are not the model's work. */
	get figures() {
		const { tokens: slots = [], step = 0, ms: elapsed = 0 } = this.latest ?? {};
		const [shown, fixed] = [slots.filter(Boolean).length, slots.filter((_, slot) => this.isFixed(slot)).length];
		const tokens = Math.max(0, (this.done?.usage.completion_tokens ?? shown) - fixed);
		const passes = this.done?.usage.passes ?? step;
		const ms = this.done?.timing.total_ms ?? elapsed;
		return { tokens, passes, ms, perPass: passes && tokens / passes, perSecond: ms && (1000 * tokens) / ms };
	}
}

/** What an answer is to look like, apart from the settings. @param {Task} ask @returns {Task} */
function shapeOf({ canvas, noise, template, response_format, structured_outputs, show_schema }) {
	return { canvas, noise, template, response_format, structured_outputs, show_schema };
}

/** Token ids mean something only to the model that gave them. @param {Task} ask */
export const hasIds = ({ canvas }) =>
	Boolean(canvas?.some((item) => (typeof item === "object" ? item?.replaces : Number.isInteger(item))));

/** The task of the turn that a request answers. An edit's canvas is no part of it. @param {Task} ask @param {Edited} [origin] */
export const taskOf = (ask, origin) => shapeOf(origin?.task ?? (origin || hasIds(ask) ? {} : ask));
