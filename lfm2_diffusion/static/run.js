/** One request and everything the server said about it. */
export class Run {
	/** @type {FirstFrame | undefined} */ first;
	/** @type {Frame[]} */ frames = [];
	/** @type {Done | undefined} */ done;
	/** @type {Failure | undefined} */ failure;
	/** By slot, the frame that revealed it. @type {(Frame | undefined)[]} */ reveals = [];
	/** By slot, the indices of the frames that corrected it. @type {number[][]} */ #corrections = [];
	onchange = () => {};

	/** @param {Ask} ask */
	constructor(ask) {
		this.ask = ask;
	}

	/** @param {Line} line */
	add(line) {
		if ("done" in line) this.done = line;
		else if ("error" in line) this.failure = line;
		else if ("format" in line) {
			const { messages, settings, seed, canvas } = line;
			this.ask = { ...settings, messages, seed, canvas };
			this.first = line;
			this.frames = [line];
		} else {
			for (const slot of line.corrected ?? []) {
				this.#corrections[slot] = [...(this.#corrections[slot] ?? []), this.frames.length];
			}
			this.frames.push(line);
			for (const slot of line.revealed) this.reveals[slot] = line;
		}
		this.onchange();
	}

	get ended() {
		return Boolean(this.done ?? this.failure);
	}

	get latest() {
		return this.frames[this.frames.length - 1];
	}

	/** The answer, or what stands left of the first mask. */
	get text() {
		if (this.done) return this.done.text;
		const tokens = this.latest?.tokens ?? [];
		const mask = tokens.indexOf(null);
		return (mask < 0 ? tokens : tokens.slice(0, mask)).join("").trim();
	}

	/** How many slots the answer takes: all of them until it has ended. */
	get length() {
		const tokens = this.latest?.tokens ?? [];
		return this.ended ? tokens.findLastIndex(Boolean) + 1 : tokens.length;
	}

	/** The token that a correction up to frame `index` has replaced. @param {number} slot @param {number} index */
	replaced(slot, index) {
		const corrected = this.#corrections[slot]?.findLast((at) => at <= index);
		return corrected ? (this.frames[corrected - 1].tokens[slot] ?? undefined) : undefined;
	}

	/** @param {number} slot */
	isFixed(slot) {
		return typeof this.first?.tokens[slot] === "string";
	}

	/** The canvas was given in full, so the answer ends at its last slot by design. */
	get closed() {
		const slots = this.first?.tokens.length ?? 0;
		return this.ask.canvas?.length === slots || this.isFixed(slots - 1);
	}

	get cutOff() {
		return this.done?.finish_reason === "length" && !this.closed;
	}

	/** Measured by the server, whatever the playback shows. Fixed slots are not the model's work. */
	get figures() {
		const { tokens: slots = [], step = 0, ms: elapsed = 0 } = this.latest ?? {};
		const written = this.done ? slots.slice(0, this.done.usage.completion_tokens) : slots;
		const tokens = written.filter((token, slot) => (this.done || token) && !this.isFixed(slot)).length;
		const passes = this.done?.usage.passes ?? step;
		const ms = this.done?.timing.total_ms ?? elapsed;
		return { tokens, passes, ms, perPass: passes && tokens / passes, perSecond: ms && (1000 * tokens) / ms };
	}
}
