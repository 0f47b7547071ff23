/** What each view makes of the composer's fields. */
/** @import { Thread } from "./thread.js" */
import { Classification } from "./classify.js";
import { schemaOf } from "./extract.js";
import { Race } from "./race.js";
import { Refusal } from "./server.js";
import { Turn } from "./turn.js";

/** A prompt that is taken back to be edited has this already. */
const EXTRACT = "Extract the details from this text: ";

/**
 * @typedef {object} Activity
 * @property {string} name
 * @property {string} placeholder The prompt's.
 * @property {(model: Model) => Draft[]} examples
 * @property {(draft: Required<Draft>, thread: Thread) => void} start Throws a `Refusal` that says what is lacking.
 */

/** @param {Thread} thread @param {string} content @param {Task} [task] */
const ask = (thread, content, task) => thread.add(new Turn(thread, [{ role: "user", content }], task)).write();

/** @param {Model} model */
const questions = ({ examples }) => examples.slice(0, 4).map((prompt) => ({ prompt }));

/** @type {Record<string, Activity>} */
export const ACTIVITIES = {
	chat: {
		name: "Chat",
		placeholder: "Ask something",
		examples: questions,
		start: ({ prompt }, thread) => ask(thread, prompt),
	},
	fill: {
		name: "Fill",
		placeholder: "A question or a hint, if you like",
		examples: ({ fill_examples }) => fill_examples.map(({ prompt, text }) => ({ prompt, gaps: text })),
		start({ prompt, gaps }, thread) {
			const template = gaps.replaceAll("\u00a0", " ").replaceAll("＿", "_");
			if (!template.includes("___")) throw new Refusal("Mark at least one gap with three underscores: ___");
			ask(thread, prompt || "Fill in the blank:", { template });
		},
	},
	extract: {
		name: "Extract",
		placeholder: "Paste a text",
		examples: () => [
			{ prompt: "Maria Gomez, 34, works as a nurse in Lisbon.", fields: "name, age: integer, job, city" },
			{ prompt: "The Blue Kettle costs $24.50 and is in stock.", fields: "product, price: number, in stock: boolean" },
		],
		start({ prompt, fields }, thread) {
			const task = { structured_outputs: { json: schemaOf(fields) } };
			ask(thread, EXTRACT + prompt.replace(EXTRACT, ""), task);
		},
	},
	classify: {
		name: "Classify",
		placeholder: "Paste a text",
		examples: () => [
			{
				prompt: "The soup was cold and the waiter was rude.",
				question: "Is this review positive or negative?",
				labels: "positive, negative",
			},
			{
				prompt: "A late goal sends the champions into the final.",
				question: "What is the topic of this headline?",
				labels: "sports, politics, science, business",
			},
		],
		start: (draft, thread) => thread.add(new Classification(draft)).start(),
	},
	race: {
		name: "Race",
		placeholder: "Ask something",
		examples: questions,
		start: ({ prompt }, thread) => thread.add(new Race(prompt)).start(),
	},
};
