/** @import { Player } from "./player.js" */

import { element, iconButton, svg } from "../ui/dom.js";
import { level } from "./canvas.js";

/** Play, pause and a slider whose track is the run's map: steps from left to right, slots from top to bottom. */
export class Timeline {
	#map = svg("svg", { class: "map", preserveAspectRatio: "none", "aria-hidden": "true" });
	#slider = element("input", { type: "range", min: "0", ariaLabel: "Step" });
	#position = element("span", "position");
	#play = iconButton("play", "Play", () => this.#toggle());
	#pause = iconButton("pause", "Pause", () => this.#toggle());
	#playhead = element("div", "playhead");
	#mapped = { colours: "", steps: 0, rows: 1 };
	/** By slot, the mark of the token that stands there. @type {Map<number, Element>} */ #trails = new Map();

	/** @param {Player} player @param {() => void} onmove After the visitor has moved the player. */
	constructor(player, onmove) {
		this.player = player;
		this.onmove = onmove;
		this.#slider.oninput = () => {
			player.seek(this.#slider.valueAsNumber);
			onmove();
		};
		this.#slider.onkeydown = (event) => {
			if (event.key !== " ") return;
			event.preventDefault();
			this.#toggle();
		};
		const track = element("div", "track", this.#map, this.#slider, this.#playhead);
		this.node = element("div", "timeline", this.#play, this.#pause, track, this.#position);
	}

	#toggle() {
		if (this.player.playing) this.player.seek();
		else this.player.play();
		this.onmove();
	}

	/** @param {string} scale */
	draw(scale) {
		const { run, index, playing } = this.player;
		const last = run.frames.length - 1;
		this.node.hidden = last < 0;
		if (last < 0) return;
		const [shown, other] = playing ? [this.#pause, this.#play] : [this.#play, this.#pause];
		shown.hidden = false;
		if (document.activeElement === other) shown.focus();
		other.hidden = true;

		const position = `${run.frames[index].step} of ${run.latest.step}`;
		Object.assign(this.#slider, { max: last, value: index, ariaValueText: `Step ${position}` });
		this.#position.textContent = `step ${position}`;
		// Not on the track, from which thousands of marks would inherit it.
		this.#playhead.style.setProperty("--played", String(index / (last || 1)));
		this.#drawMap(scale);
	}

	/** Adds the frames that are new. Each column is the canvas at one step. @param {string} scale */
	#drawMap(scale) {
		const { run } = this.player;
		const steps = run.frames.length - 1;
		// Colours by order are shares of the run, so they are drawn anew whenever it has grown by a tenth.
		const colours = scale === "order" ? `${scale} ${run.ended || Math.ceil(10 * Math.log(steps))}` : scale;
		if (colours !== this.#mapped.colours) {
			this.#mapped = { colours, steps: 0, rows: 1 };
			this.#map.replaceChildren();
			this.#trails.clear();
		}
		const mapped = this.#mapped;
		for (; mapped.steps < steps; mapped.steps++) {
			const [x, frame] = [mapped.steps, run.frames[mapped.steps + 1]];
			const [start, stop] = frame.block ?? [0, frame.tokens.length];
			mapped.rows = Math.max(mapped.rows, stop);
			if (frame.block) this.#map.prepend(svg("path", { d: `M${x} ${start}h1V${stop}h-1z` }));
			for (const [y, trail] of this.#trails) {
				if (frame.tokens[y] !== null && !frame.revealed.includes(y)) continue;
				trail.setAttribute("width", String(x - Number(trail.getAttribute("x"))));
				trail.parentElement?.classList.add("taken-back");
				this.#trails.delete(y);
			}
			for (const y of run.writtenIn(frame)) {
				const trail = svg("rect", { x, y, width: "100%", height: 1 });
				const mark = svg("g", {}, trail, svg("rect", { class: "reveal", x, y, width: 1, height: 1 }));
				this.#trails.set(y, trail);
				const tint = level(run, y, x + 1, scale);
				mark.classList.toggle("tinted", tint !== undefined);
				mark.style.setProperty("--level", String(tint ?? 0));
				this.#map.append(mark);
			}
		}
		const viewBox = `0 0 ${steps || 1} ${(run.ended && run.length) || mapped.rows}`;
		if (viewBox !== this.#map.getAttribute("viewBox")) this.#map.setAttribute("viewBox", viewBox);
	}
}
