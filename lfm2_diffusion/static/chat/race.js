import { Canvas } from "../canvas/canvas.js";
import { drawFigures, waitingText } from "../canvas/figures.js";
import { Player } from "../canvas/player.js";
import { parseStored, storedLines } from "../sharing/saved-run.js";
import { failureNote } from "../stream/failures.js";
import { startJob } from "../stream/job.js";
import { Run } from "../stream/run.js";
import { failureOf, generate, ready } from "../stream/server.js";
import { editButton } from "../ui/composer.js";
import { announce, button, choice, element, isInSight, note, promptHeading, reveal } from "../ui/dom.js";
import { settings } from "../ui/settings.js";

/** One timing on a shared machine cannot tell smaller leads apart. */
const CLEAR_LEAD = 1.05;
const PRICE =
	"Watching costs time on this model: denoising computes a whole block in every pass, and takes back what fails its check. Speculation computes only the guesses that are likely to pay.";

/** The ways this model can write. @param {Ask} ask @param {Model} model @returns {[string, string, Ask][]} */
function entries(ask, { modes, limits }) {
	const steps = Math.min(ask.max_tokens ?? 1, limits.steps[1]);
	const leftToRight = modes.includes("ar")
		? { mode: "ar" }
		: { mode: "diffusion", order: "left_to_right", threshold: 1, steps };
	const checked = ask.tolerance ? ", and checks them later" : "";
	const drafts = modes.includes("diffusion") ? "with the same masks" : "from the text so far";
	/** @type {[string, string, Ask][]} */
	const all = [
		[
			"Parallel denoising",
			`Reveals the surest masks first${checked}`,
			{ ...ask, mode: "diffusion", order: "confidence" },
		],
		["Left to right", "Writes one token a pass, in order", { ...ask, ...leftToRight }],
		["Speculation", `Drafts ${drafts}, but writes in order`, { ...ask, mode: "speculative" }],
	];
	return all.filter(([, , { mode }]) => modes.includes(mode ?? ""));
}

class Lane {
	#method = element("p");
	#clock = element("p", "clock");
	#bar = element("div", "bar");
	#figures = element("ul", "figures");

	/** @param {string} name @param {string} method @param {Run} run @param {() => number} speed @param {() => void} onchange */
	constructor(name, method, run, speed, onchange) {
		this.name = name;
		this.method = this.#method.textContent = method;
		this.run = run;
		this.canvas = new Canvas(this.run);
		this.player = new Player(this.run, speed, () => {
			this.#draw();
			onchange();
		});
		this.run.onchange = () => {
			this.#clock.textContent = this.run.ended ? "" : waitingText(this.run) || "Measuring…";
			drawFigures(this.#figures, this.run);
			this.canvas.draw(0, this.run.ended);
		};
		Object.assign(this.canvas.node, { tabIndex: 0, role: "group", ariaLabel: name });
		const head = element("header", {}, element("h3", {}, name), this.#method, this.#clock);
		this.node = element("section", "lane", head, this.#bar, this.#figures, this.canvas.node);
	}

	#draw() {
		const { run, player } = this;
		const { ms = 0, tokens } = run.frames[player.index];
		const shown = tokens.slice(0, run.length).filter((token) => token !== null).length;
		this.canvas.draw(player.index, true);
		// A lane shows only some lines of a long answer.
		const { node, front } = this.canvas;
		node.scrollTop = front ? front.offsetTop + front.offsetHeight - node.clientHeight + 4 : 0;
		this.#method.textContent = this.method + (player.atEnd && run.cutOff ? ". Cut off at the length limit" : "");
		this.#clock.textContent = `${((player.atEnd ? run.figures.ms : ms) / 1000).toFixed(2)} s`;
		this.#bar.style.setProperty("--share", String(shown / (run.length || 1)));
	}
}

/** Measures the lanes one after another, so that each has the whole machine, then replays them together. */
export class Race {
	/** @type {Lane[]} */ #lanes = [];
	#speed = 1;
	#onfinish = () => {};
	#track = element("div", "lanes");
	#price = element("p", { className: "remark price", hidden: true }, PRICE);
	#notes = element("div", { className: "notes", role: "status" });

	/** @param {string} prompt */
	constructor(prompt) {
		this.prompt = prompt;
		this.node = element("article", "turn race", promptHeading(prompt), this.#notes, this.#track, this.#price);
	}

	remove() {
		this.node.remove();
	}

	/** A finished race, for the tab's store. */
	record() {
		if (!this.#lanes.length || !this.#lanes.every(({ run }) => run.done)) return undefined;
		return {
			prompt: this.prompt,
			lanes: this.#lanes.map(({ name, method, run }) => ({ name, method, ...storedLines(run) })),
		};
	}

	/** @param {{ name: string, method: string, lines?: string, packed?: string }[]} stored */
	restore(stored) {
		for (const { run, player } of this.#lineUp(stored.map((lane) => [lane.name, lane.method, parseStored(lane)]))) {
			run.onchange();
			player.seek(Infinity);
		}
		this.#showResult();
	}

	/** @param {[string, string, Run][]} entries */
	#lineUp(entries) {
		const check = () => this.#lanes.every((lane) => lane.player.atEnd) && this.#onfinish();
		this.#lanes = entries.map((entry) => new Lane(...entry, () => this.#speed, check));
		this.#track.replaceChildren(...this.#lanes.map((lane) => lane.node));
		return this.#lanes;
	}

	async start() {
		const { signal, finish } = startJob();
		/** @param {Failure} failure */
		const fail = (failure) => {
			const retry = button("Retry", () => this.start());
			this.#notes.replaceChildren(failureNote(failure, retry, editButton(this.prompt)));
			reveal(this.#notes);
			finish();
		};
		/** @param {string} text */ const say = (text) => this.#notes.replaceChildren(element("p", "remark", text));
		const served = await ready(signal, say).catch((error) => fail(failureOf(error, signal)));
		if (!served) return;
		const messages = [{ role: "user", content: this.prompt }];
		const ask = { ...settings, messages, seed: settings.seed ?? Math.floor(Math.random() * 2 ** 32) };
		const lanes = this.#lineUp(entries(ask, served).map(([name, method, own]) => [name, method, new Run(own)]));
		say("Timing each lane alone. Then they replay side by side.");
		reveal(this.#track);
		for (const { run } of lanes) {
			// With a salt of its own, no lane finds its prompt already read.
			await generate(run, () => ({ ...run.ask, cache_salt: String(Math.random()) }), signal);
			if (run.failure) return fail(run.failure);
		}
		this.#onfinish = () => {
			this.#onfinish = () => {};
			finish();
			this.#showResult();
		};
		signal.addEventListener("abort", () => {
			for (const { player } of lanes) player.seek(Infinity);
		});
		this.#replay();
	}

	#replay() {
		for (const { player } of this.#lanes) player.seek(0);
		for (const { player } of this.#lanes) player.play();
	}

	#showResult() {
		const rate = (/** @type {Lane} */ lane) => lane.run.figures.perSecond;
		const [best, second] = this.#lanes.toSorted((one, other) => rate(other) - rate(one));
		const lead = rate(best) / rate(second);
		const won = lead >= CLEAR_LEAD;
		best.node.classList.toggle("fastest", won);
		const ratio = Number.isFinite(lead) ? `, ${lead.toFixed(2)}× the next lane` : "";
		const verdict = won
			? `${best.name} wrote the most tokens a second in this run${ratio}.`
			: `Too close to call between ${best.name.toLowerCase()} and ${second.name.toLowerCase()}.`;
		const speeds = choice("Replay speed", { 1: "Real time", 0.25: "¼ speed" }, (value) => {
			this.#speed = Number(value);
		});
		const replay = button("Replay", () => this.#replay());
		this.#price.hidden = !this.#lanes[0].run.ask.tolerance || best === this.#lanes[0];
		this.#notes.replaceChildren(note(verdict, speeds.node, replay));
		// The verdict pushes the lanes down. A visitor who has scrolled away is left there.
		if (isInSight(this.#track)) reveal(this.#track);
		announce(this.#lanes.map(({ name, run }) => `${name}: ${run.text}`).join(" "));
	}
}
