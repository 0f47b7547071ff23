/** @import { Edit } from "./asks.js" */
/** @import { Thread } from "./thread.js" */

import { storedLines } from "../sharing/saved-run.js";
import { runButtons } from "../sharing/sharing.js";
import { failureNote } from "../stream/failures.js";
import { startJob } from "../stream/job.js";
import { Run } from "../stream/run.js";
import { generate, model, Refusal } from "../stream/server.js";
import { editButton } from "../ui/composer.js";
import { announce, button, count, element, iconButton, percent, promptHeading, reveal } from "../ui/dom.js";
import { Answer } from "./answer.js";
import { anotherTry, areSame, choose, firstAsk, goOn, hasAnswered, remask, TRIES } from "./asks.js";
import { remarksOn, sameAgain } from "./remarks.js";

/** The share of the earlier turns that is kept once a chat no longer fits. */
const KEPT_SHARE = 0.75;

/** Whether an ended run is worth a version beside an earlier one. @param {Run} run */
const addsSomething = (run) => (run.done ? !run.changedNothing : !run.broke && run.figures.tokens > 0);

/** Token ids mean something only to the model that gave them. @param {Run} run @param {(model: Model) => Edit | undefined} edit @returns {Build} */
const editing = (run, edit) => (served, messages) => {
	if (served.model === run.first?.model) return { ...edit(served), messages };
	throw new Refusal(`The server now runs ${served.model}, which cannot edit this answer.`);
};

/** A prompt and its answers. Each action is an attempt, and becomes a version only if it adds something. */
export class Turn {
	/** @type {Answer[]} */ #versions = [];
	/** The version that was last on show. @type {Answer | undefined} */ #version;
	/** The last attempt, unless it has become a version. @type {Run | undefined} */ #attempt;
	/** A version or the attempt, whichever is on show. @type {Answer | undefined} */ answer;
	#listening = new AbortController();
	#body = element("div");
	#actions = element("div", "actions");
	#notes = element("div", { className: "notes", role: "status" });
	#outdated = element("p", "remark outdated");
	#cut = element("p", { className: "remark cut", hidden: true });
	/** How many of the turns before it are sent. Later turns send none of the others either. */
	keeps = Infinity;

	/** @param {Thread} thread @param {Message[]} asked The prompt, after any that came with it. @param {Task} task */
	constructor(thread, asked, task = {}) {
		this.thread = thread;
		this.asked = asked;
		this.task = task;
		this.prompt = asked[asked.length - 1].content;
		const heading = promptHeading(task.noise ? `${percent(task.noise)} noise` : this.prompt);
		this.node = element("article", "turn", this.#cut, heading, this.#body, this.#notes, this.#outdated);
		if (asked.length < 2) return;
		const summary = element("summary", {}, count(asked.length - 1, "earlier message"));
		const lines = asked
			.slice(0, -1)
			.map(({ role, content }) => element("p", {}, element("b", {}, `${role} `), content));
		this.node.prepend(element("details", {}, summary, ...lines));
	}

	/** @param {number} turns */
	keep(turns) {
		this.keeps = turns;
		const sent = turns ? `only the ${count(turns, "turn")} before this one` : "nothing above this prompt";
		this.#cut.textContent = `The chat has grown too long for the model, so it reads ${sent}.`;
		this.#cut.hidden = turns === Infinity;
	}

	/** Drops several early turns at once, as each drop costs a new prefill. False if none is left. */
	#dropOldest() {
		const earlier = this.thread.messagesFor(this).filter(({ role }) => role === "user").length - 1;
		if (earlier > 0) this.keep(Math.floor(earlier * KEPT_SHARE));
		return earlier > 0;
	}

	/**
	 * With the present settings. A request that has been answered would give the same again, so it gets a new seed, and
	 * is sampled unless that brings new noise.
	 * @param {number} [seed]
	 */
	write(seed) {
		this.send((model, messages) => {
			const ask = firstAsk(messages, this.task, model);
			if (ask.noise) return { ...ask, seed };
			const isRepeat = this.#versions.some(({ run }) => hasAnswered(run, ask, model));
			return isRepeat ? { ...anotherTry(ask), seed: undefined } : ask;
		});
	}

	/** A re-mask that gives the same words back makes way for a bolder one. @param {Build} build @param {Edited} [origin] @param {number} [until] Stops it at so many revealed tokens. */
	async send(build, origin, until) {
		const run = Object.assign(new Run({ messages: this.asked }, origin), { build, until });
		const signal = this.play(run);
		const keeps = this.keeps;
		await generate(
			run,
			(model) => build(model, this.thread.messagesFor(this)),
			signal,
			() => this.#dropOldest(),
		);
		if (!run.first) this.keep(keeps);
		const tries = origin?.tries ?? TRIES.length;
		if (!origin || !run.changedNothing || tries >= TRIES.length || signal.aborted) return;
		this.send((model, messages) => anotherTry(build(model, messages), tries), { ...origin, tries: tries + 1 });
	}

	/** Repeats the action that made it. @param {Run} run */
	#retry(run) {
		const build = run.build ?? (run.origin && editing(run, () => run.ask));
		if (build) this.send(build, run.origin);
		else this.write();
	}

	/** Plays an attempt. Returns the signal that Stop gives. @param {Run} run */
	play(run) {
		const { signal, finish } = startJob();
		const answer = this.#answerOf(run);
		// The run is stored when it ends and not after its playback, so that a reload keeps it.
		answer.onend = () => {
			if (!(this.#version ? addsSomething(run) : run.done || run.text)) return;
			this.#versions = [...this.#versions.filter(({ run }) => !run.broke), answer];
			[this.#version, this.#attempt] = [answer, undefined];
			this.thread.changed();
		};
		answer.onsettle = () => {
			finish();
			const { bottom } = answer.canvas.node.getBoundingClientRect();
			if (this.#version && this.#version !== answer) this.#show(this.#version);
			else this.draw();
			if (run.done && !run.changedNothing) announce(run.text);
			// A visitor who has scrolled away is left there, unless it has failed.
			const isWatched = bottom > 0 && bottom < innerHeight;
			if (run.failure || isWatched) reveal(this.#notes.querySelector(".note") ?? this.#actions);
			reveal(answer.node.querySelector(".changed"));
		};
		this.#attempt = run;
		signal.addEventListener("abort", () => answer.player.seek(Infinity));
		this.#show(answer);
		answer.player.play();
		return signal;
	}

	/** The turn in the format of the stored chat. */
	record() {
		const runs = this.#versions.map(({ run }) => ({ ...storedLines(run), origin: run.origin }));
		const shown = this.#version ? this.#versions.indexOf(this.#version) : -1;
		return { asked: this.asked, task: this.task, keeps: this.keeps, runs, shown };
	}

	/** @param {Run[]} runs Ended ones. @param {number} shown */
	restore(runs, shown) {
		this.#versions = runs.map((run) => this.#answerOf(run));
		const unanswered = new Run({ messages: this.asked });
		unanswered.add({ code: "unfinished", error: "This was not answered." });
		const answer = this.#versions[shown] ?? this.#versions[0] ?? this.#answerOf(unanswered);
		for (const { player } of new Set([answer, ...this.#versions])) player.seek(Infinity);
		this.#show(answer);
	}

	remove() {
		this.#listening.abort();
		this.node.remove();
	}

	/** @param {Run} run @returns {Answer} */
	#answerOf(run) {
		return new Answer(run, () => this.#edits(run));
	}

	/** @param {Answer} answer */
	#show(answer) {
		const focused = this.node.contains(document.activeElement);
		this.answer?.inspector.close();
		this.answer = answer;
		if (this.#versions.includes(answer)) this.#version = answer;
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
		this.#attempt = undefined;
		this.#show(answer);
		const arrows = [...this.#actions.querySelectorAll("button")].slice(0, 2).filter((arrow) => !arrow.disabled);
		(arrows.find((arrow) => arrow.ariaLabel === pressed) ?? arrows[0])?.focus();
		announce(answer.run.text);
	}

	markIfOutdated() {
		const sent = this.answer?.run.first?.messages;
		const differs = sent && !areSame(sent.slice(0, -1), this.thread.messagesFor(this).slice(0, -1));
		this.#outdated.textContent = differs ? "This answer was not written after the turns now shown above it." : "";
	}

	/** @param {Run} run */
	#edits(run) {
		if (!run.ended || !run.latest?.ids || run.shaped || !model || model.model !== run.first?.model) return undefined;
		/** @param {(model: Model) => Edit | undefined} edit @param {number} [tries] */
		const send = (edit, tries) =>
			void this.send(editing(run, edit), { text: run.text, cutOff: run.cutOff || !run.done, task: this.task, tries });
		return {
			/** @param {number} slot @param {number} id */
			choose: (slot, id) => send((model) => choose(run, slot, id, model)),
			/** @param {Selected} selected */
			remask: (selected) => send((model) => remask(run, selected, model), 1),
			goOn: goOn(run, model) && (() => send((model) => goOn(run, model))),
		};
	}

	/** The buttons and notes of the answer on show. */
	draw() {
		const [answer, versions] = [this.answer, this.#versions];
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
		const write = () => this.write();
		const restore = () =>
			this.node.dispatchEvent(new CustomEvent("restore", { bubbles: true, detail: answer.run.text }));
		const again = this.task.noise ? button("Again", write) : iconButton("again", "Regenerate", write);
		const noise = this.thread.isChat && answer.run.text ? [iconButton("noise", "Add noise", restore)] : [];
		this.#actions.append(again, ...noise, ...runButtons(answer.run, this.#notes));
		if (this.#attempt?.changedNothing) this.#notes.append(sameAgain(this.#attempt));
		const failed = this.#attempt?.failure ? this.#attempt : answer.run;
		const edit = this.thread.isChat ? [editButton(this.prompt)] : [];
		const retry = button("Retry", () => this.#retry(failed));
		if (failed.failure) this.#notes.append(failureNote(failed.failure, retry, ...edit));
		const isFirst = versions.length === 1 && !this.#attempt && !this.node.previousElementSibling;
		this.#notes.append(...remarksOn(answer.run, this.#edits(answer.run), isFirst));
	}
}
