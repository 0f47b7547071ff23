import { failureNote, promptHeading } from "./composer.js";
import { announce, button, element, listed, meter, reveal } from "./dom.js";
import { startJob } from "./job.js";
import { exchange, Refusal } from "./server.js";

/** A text, and a bar for each of its labels. */
export class Classification {
	#scores = element("ul", "meters");
	#notes = element("div", { className: "notes", role: "status" });

	/** @param {Required<Draft>} draft */
	constructor({ prompt, question, labels }) {
		this.body = { question: question || "What is this text about?", labels: listed(labels), texts: [prompt] };
		if (this.body.labels.length < 2) throw new Refusal("Give two labels or more, with commas between them.");
		const asked = element("p", "remark", this.body.question);
		this.node = element("article", "turn", promptHeading(prompt), asked, this.#scores, this.#notes);
	}

	remove() {
		this.node.remove();
	}

	async start() {
		const { signal, finish } = startJob();
		const status = element("p", "remark");
		/** @param {string} text */ const say = (text) => status.replaceChildren(text || "Scoring each label…");
		this.#notes.replaceChildren(status);
		for await (const reply of exchange("api/classify", () => this.body, signal, say)) {
			if (reply.results) this.#show(reply.results[0]);
			else {
				const retry = button("Retry", () => this.start());
				this.#notes.replaceChildren(failureNote(reply, this.body.texts[0], retry));
			}
		}
		finish();
		reveal(this.#notes);
	}

	/** @param {{ label: string, scores: Record<string, number> }} result */
	#show({ label, scores }) {
		const ranked = Object.entries(scores).sort(([, one], [, other]) => other - one);
		this.#scores.replaceChildren(...ranked.map(([name, share]) => meter(name, share)));
		this.#notes.replaceChildren(element("p", "remark", "Shares among these labels: one wins even if none fits."));
		announce(label);
	}
}
