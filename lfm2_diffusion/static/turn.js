/** @import { Thread } from "./thread.js" */
import { Answer } from "./answer.js";
import { anotherTry, choose, goOn, remask, TRIES, withTask } from "./asks.js";
import { failureNote, promptHeading } from "./composer.js";
import { announce, button, count, element, iconButton, reveal } from "./dom.js";
import { startJob, stopJob } from "./job.js";
import { remarksOn } from "./remarks.js";
import { Run } from "./run.js";
import { generate, model, Refusal } from "./server.js";
import { settings } from "./settings.js";
import { sharingButtons } from "./sharing.js";

/** @typedef {(model: Model, messages: Message[]) => Ask} Build Called when the model is ready. */

/** A prompt and its answers. Every edit adds a version, so none is lost. */
export class Turn {
	/** @type {Answer[]} */ versions = [];
	/** The version on show. @type {Answer | undefined} */ answer;
	#startsOver = false;
	/** The requests written from the settings so far. @type {Set<string>} */ #tried = new Set();
	/** The last attempt. @type {{ run: Run, retry(): void } | undefined} */ #attempt;
	#listening = new AbortController();
	#body = element("div");
	#actions = element("div", "actions");
	#notes = element("div", { className: "notes", role: "status" });
	#outdated = element("p", "remark outdated");

	/** @param {Thread} thread @param {Message[]} asked The prompt, after any that came with it. @param {Task} task */
	constructor(thread, asked, task = {}) {
		this.thread = thread;
		this.asked = asked;
		this.task = task;
		this.prompt = asked[asked.length - 1].content;
		this.node = element("article", "turn", promptHeading(this.prompt), this.#body, this.#notes, this.#outdated);
		if (asked.length < 2) return;
		const summary = element("summary", {}, count(asked.length - 1, "earlier message"));
		const lines = asked
			.slice(0, -1)
			.map(({ role, content }) => element("p", {}, element("b", {}, `${role} `), content));
		this.node.prepend(element("details", {}, summary, ...lines));
	}

	/** Nothing above its prompt is sent. */
	get startsOver() {
		return this.#startsOver;
	}

	startOver() {
		if (!this.#startsOver) this.node.querySelector("h2")?.before(element("p", "remark cut", "Nothing above is sent."));
		this.#startsOver = true;
	}

	/** With the present settings. A request that was made before would give the same again, so it is sampled. */
	write(again = false) {
		this.send((model, messages) => {
			const ask = withTask({ ...settings, messages }, this.task, model);
			const key = JSON.stringify([model.model, ask]);
			const repeats = again && (!this.#tried.size || this.#tried.has(key));
			this.#tried.add(key);
			return repeats ? anotherTry(ask) : ask;
		});
	}

	/** True if it came to an end by itself. @param {Build} build @param {Edited} [origin] */
	async send(build, origin, retry = () => void this.send(build, origin)) {
		const run = new Run({ messages: this.asked }, origin);
		const signal = this.play(run, retry);
		await generate(run, (model) => build(model, this.thread.messagesFor(this)), signal);
		return !signal.aborted;
	}

	/** Adds a version and plays it. Returns the signal that Stop gives. @param {Run} run */
	play(run, retry = () => this.write()) {
		const { signal, finish } = startJob();
		const old = this.answer?.run.text ? this.answer : undefined;
		const answer = this.#add(run, () => {
			finish();
			// Only a stop that has left some words takes an old answer's place.
			if (old && run.failure && !(run.failure.code === "stopped" && run.text)) {
				if (!run.text) this.versions.pop();
				this.show(old);
			} else this.draw();
			this.thread.changed();
			if (run.done) announce(run.text);
			const { bottom } = answer.canvas.node.getBoundingClientRect();
			// A visitor who has scrolled away is left there, unless it has failed.
			if (run.failure || (bottom > 0 && bottom < innerHeight)) reveal(this.#notes.querySelector(".note"));
			reveal(answer.node.querySelector(".changed"));
		});
		this.#attempt = { run, retry };
		signal.addEventListener("abort", () => answer.player.seek(Infinity));
		this.show(answer);
		answer.player.play();
		return signal;
	}

	/** @param {Run[]} runs Ended ones. @param {number} shown */
	restore(runs, shown) {
		for (const run of runs) this.#add(run, () => {}).player.seek(Infinity);
		this.show(this.versions[shown] ?? this.versions[0]);
	}

	/** @param {Run} run @param {() => void} onsettle */
	#add(run, onsettle) {
		/** @type {Answer} */ const answer = new Answer(run, () => this.#edits(answer), onsettle);
		this.versions = [...this.versions.filter(({ run }) => run.text || run.done), answer];
		return answer;
	}

	remove() {
		this.#listening.abort();
		this.node.remove();
	}

	/** @param {Answer} answer */
	show(answer) {
		const focused = this.node.contains(document.activeElement);
		this.answer?.inspector.close();
		this.answer = answer;
		this.#listening.abort();
		this.#listening = new AbortController();
		answer.inspector.listen(this.#listening.signal);
		this.#body.replaceChildren(answer.node);
		answer.tools.append(this.#actions);
		this.draw();
		if (focused) answer.canvas.node.focus({ preventScroll: true });
		answer.inspector.close();
		this.thread.changed();
	}

	/** Turns to another version, and keeps the keyboard on the arrows. @param {Answer} answer */
	#page(answer) {
		const pressed = document.activeElement?.ariaLabel;
		this.show(answer);
		const arrows = [...this.#actions.querySelectorAll("button")].slice(0, 2).filter((arrow) => !arrow.disabled);
		(arrows.find((arrow) => arrow.ariaLabel === pressed) ?? arrows[0])?.focus();
		announce(answer.run.text);
	}

	markIfOutdated() {
		/** @param {Message[]} messages */
		const spelled = (messages) => JSON.stringify(messages.map(({ content }) => content.normalize().trim()));
		const sent = this.answer?.run.first?.messages;
		const differs = sent && spelled(sent.slice(0, -1)) !== spelled(this.thread.messagesFor(this).slice(0, -1));
		this.#outdated.textContent = differs ? "This answer was not written after the turns now shown above it." : "";
	}

	/** Token ids mean something only to the model that gave them. @param {Answer} answer */
	#edits(answer) {
		const { run } = answer;
		if (!run.ended || !run.latest?.ids || run.shaped || !model || model.model !== run.first?.model) return undefined;
		const longer = goOn(run, model);
		return {
			/** @param {number} slot @param {number} id */
			choose: (slot, id) => this.#edit(run, (model) => choose(run, slot, id, model)),
			/** @param {number[]} slots */
			remask: (slots) => this.#remask(answer, slots),
			goOn: longer && (() => this.#edit(run, () => longer)),
		};
	}

	/** @param {Run} run @param {(model: Model) => Ask} edit @param {number} [tries] */
	#edit(run, edit, tries) {
		/** @type {Build} */
		const build = (served, messages) => {
			if (served.model === run.first?.model) return { ...edit(served), messages };
			throw new Refusal(`The server now runs ${served.model}, which cannot edit this answer.`);
		};
		return this.send(build, { text: run.text, cutOff: run.cutOff, tries });
	}

	/** Tries that give the same words back make way for a bolder one. @param {Answer} old @param {number[]} slots */
	async #remask(old, slots) {
		for (const tries of TRIES.keys()) {
			const ended = await this.#edit(old.run, (model) => remask(old.run, slots, tries, model), tries + 1);
			const tried = this.#attempt?.run;
			if (!ended || !tried?.done || tried.text !== old.run.text || tries + 1 === TRIES.length) return;
			stopJob();
			this.versions.pop();
			this.show(old);
		}
	}

	/** The buttons and notes of the version on show. */
	draw() {
		const { answer, versions } = this;
		this.#actions.replaceChildren();
		this.#notes.replaceChildren();
		if (!answer?.settled) return;
		if (versions.length > 1) {
			const index = versions.indexOf(answer);
			const [previous, next] = [versions[index - 1], versions[index + 1]];
			this.#actions.append(
				iconButton("previous", "Previous version", () => this.#page(previous), !previous),
				`${index + 1}/${versions.length}`,
				iconButton("next", "Next version", () => this.#page(next), !next),
			);
		}
		const again = iconButton("again", "Regenerate", () => this.write(true));
		this.#actions.append(again, ...sharingButtons(answer.run, this.#notes));
		const { run, retry } = this.#attempt?.run.failure ? this.#attempt : { run: answer.run, retry: () => this.write() };
		if (run.failure) this.#notes.append(failureNote(run.failure, this.prompt, this.#retryButton(run, retry)));
		const isFirst = versions.length === 1 && !this.node.previousElementSibling;
		this.#notes.append(...remarksOn(answer.run, this.#edits(answer), isFirst));
	}

	/** @param {Run} run @param {() => void} retry */
	#retryButton({ failure, ask }, retry) {
		const outgrown = ["prompt", "messages"].includes(failure?.field ?? "") && ask.messages.length > 1;
		if (!outgrown || this.startsOver) return button("Retry", retry);
		return button("Send without earlier turns", () => {
			this.startOver();
			this.write();
		});
	}
}
