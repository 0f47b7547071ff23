import { Answer } from "./answer.js";
import { choose, goOn, remask, secondTry } from "./asks.js";
import { failureNote } from "./composer.js";
import { announce, button, byId, count, element, iconButton, note } from "./dom.js";
import { startJob } from "./job.js";
import { linkTo } from "./link.js";
import { Run } from "./run.js";
import { downloadRun } from "./saved-run.js";
import { generate, model } from "./server.js";
import { tightBudget } from "./settings.js";

/** A prompt and its answers. Every edit adds a version, so none is lost. */
export class Turn {
	/** @type {Answer[]} */ #versions = [];
	/** @type {Answer | undefined} */ answer;
	#listening = new AbortController();
	#body = element("div");
	#actions = element("div", "actions");
	#notes = element("div", { className: "notes", role: "status" });

	/** @param {Message[]} messages @param {Message[]} earlier Those that the page does not show already. */
	constructor(messages, earlier = []) {
		this.prompt = messages[messages.length - 1].content;
		this.node = element("article", "turn", element("h2", "prompt", this.prompt), this.#body, this.#notes);
		if (!earlier.length) return;
		const summary = element("summary", {}, count(earlier.length, "earlier message"));
		const lines = earlier.map(({ role, content }) => element("p", {}, element("b", {}, `${role} `), content));
		this.node.prepend(element("details", {}, summary, ...lines));
	}

	/** @param {Ask} ask */
	send(ask) {
		const run = new Run(ask);
		generate(run, this.play(run));
	}

	/** Adds a version and plays it. Returns the signal that Stop gives. @param {Run} run */
	play(run) {
		const { signal, finish } = startJob();
		const settle = () => {
			finish();
			if (this.answer !== answer) return;
			this.#drawControls(answer);
			if (run.done) announce(run.text);
			this.#revealNote(answer);
		};
		const answer = new Answer(run, () => this.#edits(run), settle);
		signal.addEventListener("abort", () => answer.player.seek(Infinity));
		this.#versions = [...this.#versions.filter((version) => version.run.frames.length > 1), answer];
		this.#show(answer);
		answer.player.play();
		return signal;
	}

	/** A note must not stay behind the composer, but a visitor who has scrolled away is left there. @param {Answer} answer */
	#revealNote(answer) {
		const { bottom } = answer.canvas.node.getBoundingClientRect();
		if (bottom < 0 || bottom > innerHeight) return;
		const behavior = matchMedia("(prefers-reduced-motion)").matches ? "instant" : "smooth";
		this.#notes.querySelector(".note")?.scrollIntoView({ block: "nearest", behavior });
	}

	remove() {
		this.#listening.abort();
		this.node.remove();
	}

	/** @param {Answer} answer */
	#show(answer) {
		const focused = this.node.contains(document.activeElement);
		this.answer?.inspector.close();
		this.answer = answer;
		this.#listening.abort();
		this.#listening = new AbortController();
		answer.inspector.listen(this.#listening.signal);
		this.#body.replaceChildren(answer.node);
		answer.tools.append(this.#actions);
		this.#drawControls(answer);
		if (focused) answer.canvas.node.focus({ preventScroll: true });
		answer.inspector.close();
	}

	/** Turns to another version, and keeps the keyboard on the arrows. @param {Answer} answer */
	#page(answer) {
		const pressed = document.activeElement?.ariaLabel;
		this.#show(answer);
		const arrows = [...this.#actions.querySelectorAll("button")].slice(0, 2).filter((arrow) => !arrow.disabled);
		(arrows.find((arrow) => arrow.ariaLabel === pressed) ?? arrows[0])?.focus();
		announce(answer.run.text);
	}

	/** Token ids mean something only to the model that gave them. @param {Run} run */
	#edits(run) {
		const served = model;
		if (!run.ended || !run.latest?.ids || !served || served.model !== run.first?.model) return undefined;
		return {
			/** @param {number} slot @param {number} id */
			choose: (slot, id) => this.send(choose(run, slot, id, served)),
			/** @param {number[]} slots */
			remask: (slots) => this.send(remask(run, slots, served)),
			goOn: run.latest.tokens.length < served.limits.max_tokens[1] && (() => this.send(goOn(run, served))),
		};
	}

	/** @param {Answer} answer */
	#drawControls(answer) {
		const { run, settled } = answer;
		this.#actions.replaceChildren();
		this.#notes.replaceChildren(...(settled ? this.#notesOn(run) : []));
		if (!settled) return;
		if (this.#versions.length > 1) {
			const index = this.#versions.indexOf(answer);
			const [previous, next] = [this.#versions[index - 1], this.#versions[index + 1]];
			this.#actions.append(
				iconButton("previous", "Previous version", () => this.#page(previous), !previous),
				`${index + 1}/${this.#versions.length}`,
				iconButton("next", "Next version", () => this.#page(next), !next),
			);
		}
		if (run.first && run.first.model === model?.model) {
			this.#actions.append(iconButton("again", "Regenerate", () => this.send(secondTry(run.ask))));
		}
		this.#actions.append(
			iconButton("copy", "Copy answer", () => this.#copy("Answer", run.text)),
			iconButton("link", "Copy link", () => this.#copy("Link", linkTo(run))),
			iconButton("download", "Download run", () => downloadRun(run)),
		);
	}

	/** @param {Run} run */
	#notesOn(run) {
		const { ask, first, failure } = run;
		const edits = this.#edits(run);
		const foreign = first && model && first.model !== model.model;
		/** @type {HTMLElement[]} */ const notes = [];
		/** @param {string} text */ const remark = (text) => notes.push(element("p", "remark", text));
		if (failure) {
			const outgrown = ["prompt", "messages"].includes(failure.field ?? "") && ask.messages.length > 1;
			const retry = outgrown
				? button("Send without earlier turns", () => this.send({ ...ask, messages: ask.messages.slice(-1) }))
				: button("Retry", () => this.send(ask));
			notes.push(failureNote(failure, this.prompt, ...(foreign ? [] : [retry])));
		} else if (run.cutOff) {
			const text = `Cut off at the length limit of ${count(run.latest.tokens.length, "token")}.`;
			notes.push(note(text, ...(edits?.goOn ? [button("Continue", edits.goOn)] : [])));
		} else if (!run.text) notes.push(note("The model ended its answer without a word."));
		if (!first) return notes;
		if (foreign) remark(`Written by ${first.model}, which this server does not run, so it cannot be edited.`);
		else if (model && tightBudget(ask, model)) notes.push(note(tightBudget(ask, model)));
		if (ask.temperature) remark(`Sampled at temperature ${ask.temperature} with seed ${ask.seed}.`);
		if (!foreign && model?.lookahead === "block" && ask.canvas?.includes(null)) {
			remark(`To the right of a mask, this model sees only the rest of its block of ${ask.block_size}.`);
		}
		if (edits && run.done && this.#versions.length === 1 && !this.node.previousElementSibling) {
			remark("Pick a word to see what else the model considered, or select a few and re-mask them.");
		}
		return notes;
	}

	/** An embedding page may withhold the clipboard; the text is then shown, selected. @param {string} what @param {string} text */
	async #copy(what, text) {
		const receipt = note(`${what} copied.`);
		receipt.classList.add("receipt");
		try {
			await navigator.clipboard.writeText(text);
			setTimeout(() => receipt.remove(), 2500);
		} catch {
			const field = element("textarea", { value: text, readOnly: true, ariaLabel: what });
			receipt.replaceChildren(element("p", {}, "Copy it from here:"), field);
		}
		byId("threads").querySelector(".receipt")?.remove();
		this.#notes.prepend(receipt);
		receipt.querySelector("textarea")?.select();
	}
}
