/** One request and everything the server said about it. */
export class Run {
	/** As they came. @type {(Line | Delta)[]} */ lines = [];
	/** @type {FirstFrame | undefined} */ first;
	/** @type {Frame[]} */ frames = [];
	/** @type {Done | undefined} */ done;
	/** @type {Failure | undefined} */ failure;
	/** By slot, the frame that revealed it. @type {(Frame | undefined)[]} */ reveals = [];
	/** By slot, the indices of the frames that revealed it. @type {number[][]} */ #revealedAt = [];
	/** What it is waiting for. */ status = "";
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
			this.ask = { ...settings, messages, seed, prediction, ...taskOf(line) };
			this.first = line;
			this.frames = [line];
			this.lines = [];
		} else {
			for (const slot of line.revealed) {
				this.reveals[slot] = line;
				this.#revealedAt[slot] = [...(this.#revealedAt[slot] ?? []), this.frames.length];
			}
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

	get latest() {
		return this.frames[this.frames.length - 1];
	}

	/** The answer. In an unfinished one, an ellipsis stands for masks between words. */
	get text() {
		if (this.done) return this.done.text.trimEnd();
		const tokens = this.latest?.tokens.slice(0, this.latest.tokens.findLastIndex(Boolean) + 1) ?? [];
		const shown = tokens.map((token, slot) => token ?? (tokens[slot - 1] === null ? "" : " …"));
		return shown.join("").trim();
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

	/** The slots from an edit's first changed character to its last. */
	get changed() {
		if (!this.origin || !this.done) return [];
		const [now, was] = [this.text, this.origin.text];
		const most = Math.min(now.length, was.length);
		let [head, tail, end] = [0, 0, 0];
		while (head < most && now[head] === was[head]) head++;
		while (head + tail < most && now.at(-1 - tail) === was.at(-1 - tail)) tail++;
		return this.latest.tokens.flatMap((token, slot) => {
			end += token?.length ?? 0;
			const differs = token && end > head && end - token.trimStart().length < now.length - tail;
			return differs ? [slot] : [];
		});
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
		return this.hasGaps || this.ask.canvas?.length === slots || this.isFixed(slots - 1);
	}

	/** An edit within an answer that was cut off leaves it so. */
	get cutOff() {
		return Boolean(this.done && (this.closed ? this.origin?.cutOff : this.done.finish_reason === "length"));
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
export function taskOf({ canvas, template, response_format, structured_outputs, show_schema }) {
	return { canvas, template, response_format, structured_outputs, show_schema };
}
