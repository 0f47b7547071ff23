/** @import { Run } from "../stream/run.js" */
/** @import { Edits } from "../canvas/inspector.js" */
import { Canvas } from "../canvas/canvas.js";
import { drawFigures, waitingText } from "../canvas/figures.js";
import { Inspector } from "../canvas/inspector.js";
import { Player } from "../canvas/player.js";
import { Timeline } from "../canvas/timeline.js";
import { byId, choice, element } from "../ui/dom.js";
import { renderMarkdown } from "./markdown.js";
import { explanationOf } from "./remarks.js";

const VIEWS = { plain: "Plain", confidence: "Confidence", order: "Order", markdown: "Markdown" };
/** @type {Record<string, string[]>} */
const LEGENDS = { confidence: ["unsure", "sure"], order: ["first", "last"] };
const SPARE_PIXELS = 96;

/** One run on the page: its canvas, timeline and figures. */
export class Answer {
	/** The run has ended, and its first playback has too, or was paused. */
	settled = false;
	onend = () => {};
	onsettle = () => {};
	#ended = false;
	#view = "plain";
	#drawn = -1;
	#paint = 0;
	#reading = element("div", { className: "reading", hidden: true });
	#waiting = element("p", { className: "waiting", role: "status" });
	#thought = element("details", "fold", element("summary", {}, "The model's thought"));
	#explanation = element("p", "remark explanation");
	#figures = element("ul", "figures");
	#legend = element("div", "legend");
	#views = choice("View", VIEWS, (view) => this.#setView(view));
	/** The row where a turn adds its own buttons. */
	tools = element("div", "tools", this.#views.node, this.#legend);

	/** @param {Run} run @param {() => Edits | undefined} edits */
	constructor(run, edits) {
		this.run = run;
		const realTime = /** @type {HTMLInputElement} */ (byId("real-time"));
		const speed = () => Number(realTime.checked);
		this.player = new Player(run, speed, () => this.#draw());
		this.canvas = new Canvas(run);
		this.timeline = new Timeline(this.player, () => this.#follow());
		this.inspector = new Inspector(this.canvas, edits);
		const sheet = element("div", "sheet", this.canvas.node, this.inspector.node, this.#reading);
		const below = [this.#explanation, this.timeline.node, this.#figures, this.tools];
		this.node = element("div", "answer", this.#waiting, this.#thought, sheet, ...below);
		this.#thought.ontoggle = () => {
			this.canvas.showsThought = this.#thought.open;
			this.#draw();
		};
		run.onchange = () => {
			// The model may share this CPU, so lines that come in a burst are drawn once.
			cancelAnimationFrame(this.#paint);
			if (run.failure) this.player.seek(Infinity);
			else if (run.done) this.player.advance();
			else this.#paint = requestAnimationFrame(() => this.player.advance());
		};
	}

	/** @param {string} view */
	#setView(view) {
		this.#view = view;
		if (view === "markdown") {
			this.player.seek(Infinity);
			renderMarkdown(this.#reading, this.run.text);
		}
		this.#draw();
	}

	#draw() {
		const { run, player, canvas } = this;
		const ending = run.ended && !this.#ended;
		this.#ended = run.ended;
		const settling = run.ended && !player.playing && !this.settled;
		this.settled ||= settling;
		if (this.#view === "markdown" && !player.atEnd) {
			this.#view = "plain";
			this.#views.set("plain");
		}
		const view = this.#view;
		this.node.dataset.view = view;
		this.node.classList.toggle("settled", this.settled);
		this.node.classList.toggle("ended", run.ended);
		this.node.classList.toggle("filled", run.closed && !run.origin && !run.ask.noise);
		canvas.node.hidden = view === "markdown";
		this.#reading.hidden = view !== "markdown";
		this.tools.hidden = !run.first;
		this.#thought.hidden = !run.thought || view === "markdown";

		const waiting = waitingText(run);
		if (this.#waiting.textContent !== waiting) this.#waiting.textContent = waiting;
		this.#explanation.textContent =
			view === "markdown" ? "To pick a word or re-mask some, choose Plain." : explanationOf(run);
		this.#explanation.classList.toggle("always", view === "markdown");
		const [low, high] = LEGENDS[view] ?? [];
		this.#legend.replaceChildren(...(low ? [low, element("i"), high] : []));
		// A visitor who has scrolled away from the writing is left there.
		const following = (player.playing || settling) && player.index !== this.#drawn && !this.#offScreen();
		canvas.draw(player.index, this.settled, view);
		// Until the end the canvas only grows, so nothing under it bobs up and down.
		canvas.node.style.minHeight = this.settled ? "" : `${canvas.node.offsetHeight}px`;
		if (player.index !== this.#drawn) this.inspector.close();
		this.#drawn = player.index;
		this.timeline.draw(view);
		drawFigures(this.#figures, run);
		if (following && this.#offScreen() > 0) this.#follow();
		if (ending) this.onend();
		if (settling) this.onsettle();
	}

	/** In pixels, how far the writing lies below the visible part of the page, or with a minus above it. */
	#offScreen() {
		const front = this.canvas.front?.getBoundingClientRect();
		if (!front) return 0;
		const top = Math.max(0, byId("top").getBoundingClientRect().bottom);
		const bottom = byId("dock").getBoundingClientRect().top - this.timeline.node.offsetHeight;
		return Math.trunc(Math.max(0, front.bottom - bottom) + Math.min(0, front.top - top));
	}

	/** Scrolls the writing into sight, with some lines to spare. */
	#follow() {
		const distance = this.#offScreen();
		if (distance) scrollBy(0, distance + Math.sign(distance) * Math.min(SPARE_PIXELS, innerHeight / 8));
	}
}
