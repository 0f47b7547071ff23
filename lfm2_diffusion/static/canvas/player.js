/** @import { Run } from "../stream/run.js" */
import { clamp } from "../ui/dom.js";

/** A paced step lasts between these bounds, and less the longer the run. */
const PACE = { runMs: 6000, shortestMs: 30, longestMs: 150 };

/** Walks through a run's frames, at a pace that eyes follow or at the measured one. It may be ahead of the stream. */
export class Player {
	index = 0;
	playing = false;
	#timer = 0;
	/** When the frame on show was due. */
	#due = 0;

	/** @param {Run} run @param {() => number} speed 1 is real time, 0 is paced. @param {() => void} onchange */
	constructor(run, speed, onchange) {
		this.run = run;
		this.speed = speed;
		this.onchange = onchange;
	}

	get atEnd() {
		return this.run.ended && this.index >= this.run.frames.length - 1;
	}

	play() {
		if (this.atEnd) this.index = 0;
		this.playing = true;
		this.#due = performance.now();
		this.advance();
	}

	replay() {
		this.index = 0;
		this.play();
	}

	/** Pauses on a frame. @param {number} index */
	seek(index = this.index) {
		this.index = clamp(index, 0, Math.max(0, this.run.frames.length - 1));
		this.playing = false;
		this.advance();
	}

	/** Moves to the last frame that is due. Call it whenever the run grows. */
	advance() {
		clearTimeout(this.#timer);
		const now = performance.now();
		while (this.playing && this.index < this.run.frames.length - 1) {
			const due = this.#due + this.#wait();
			if (due > now) {
				this.#timer = setTimeout(() => this.advance(), due - now);
				break;
			}
			// Paced playback does not rush to make up for a frame that came late.
			this.#due = this.speed() || document.hidden ? due : now;
			this.index++;
		}
		if (this.atEnd) this.playing = false;
		this.onchange();
	}

	#wait() {
		const { frames } = this.run;
		const speed = this.speed();
		if (!speed) return clamp(PACE.runMs / frames.length, PACE.shortestMs, PACE.longestMs);
		return ((frames[this.index + 1].ms ?? 0) - (frames[this.index].ms ?? 0)) / speed;
	}
}
