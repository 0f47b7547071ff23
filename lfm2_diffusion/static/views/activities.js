/** How each view turns its input boxes into a request, and fills them from one. */
/** @import { Tool } from "./result.js" */
/** @import { Thread } from "../chat/thread.js" */

import { Race } from "../chat/race.js";
import { Turn } from "../chat/turn.js";
import { Refusal } from "../stream/server.js";
import { CLASSIFY } from "./classify.js";
import { EXTRACT } from "./extract.js";
import { noise, takeSeed } from "./restore.js";
import { Result } from "./result.js";

const FILL = "Fill in the blank:";

/** @type {Tool<any, any>[]} */
export const TOOLS = [EXTRACT, CLASSIFY];

/**
 * @typedef {object} Activity
 * @property {string} name
 * @property {boolean} [keepsDraft] What was sent stays in the boxes, to be varied.
 * @property {(model: Model) => Draft[]} examples
 * @property {(draft: Draft, thread: Thread) => void} start Throws a `Refusal` that says what is lacking.
 */

/** @param {Thread} thread @param {string} content @param {Task} [task] */
const ask = (thread, content, task) => thread.add(new Turn(thread, [{ role: "user", content }], task)).write();

/** @param {Model} model */
const questions = ({ examples }) => examples.slice(0, 4).map((prompt) => ({ prompt }));

/** @param {Draft} draft @param {string} box @param {string} lack */
function needed(draft, box, lack) {
	if (!draft[box]) throw new Refusal(lack, { cause: box });
	return draft[box];
}

/** @param {Tool<any, any>} tool @param {string} lack @returns {Activity["start"]} */
const startTool = (tool, lack) => (draft, thread) => {
	needed(draft, "text", lack);
	thread.add(new Result(tool, tool.requestOf(draft))).start();
};

/** @type {Record<string, Activity>} */
export const ACTIVITIES = {
	chat: {
		name: "Chat",
		examples: questions,
		start: (draft, thread) => ask(thread, needed(draft, "prompt", "")),
	},
	fill: {
		name: "Fill",
		keepsDraft: true,
		examples: ({ fill_examples }) => fill_examples.map(({ prompt, text }) => ({ prompt, gaps: text })),
		start(draft, thread) {
			const typed = needed(draft, "gaps", "Type a text first, with ___ for each gap.");
			const template = typed.replaceAll("\u00a0", " ").replaceAll("＿", "_");
			if (!template.includes("___"))
				throw new Refusal("Mark at least one gap with three underscores: ___", { cause: "gaps" });
			ask(thread, draft.prompt || FILL, { template });
		},
	},
	restore: {
		name: "Restore",
		keepsDraft: true,
		examples: () => [
			{
				text: "The old lighthouse stands at the end of the pier, and every night its lamp guides the fishing boats back into the harbour.",
			},
			{
				text: "Bees fly from flower to flower to collect nectar, which they carry back to the hive and turn into honey for the winter.",
			},
		],
		start(draft, thread) {
			const canvas = [needed(draft, "text", "Paste the text that is to get noise.")];
			const turn = new Turn(thread, [{ role: "user", content: FILL }], { canvas, noise: noise() });
			thread.add(turn).write(takeSeed());
		},
	},
	extract: {
		name: "Extract",
		keepsDraft: true,
		examples: () => [
			{ text: "Maria Gomez, 34, works as a nurse in Lisbon.", fields: "name, age: integer, job, city, email" },
			{ text: "The Blue Kettle costs $24.50 and is in stock.", fields: "product, price: number, in stock: boolean" },
		],
		start: startTool(EXTRACT, "Paste the text that holds the fields."),
	},
	classify: {
		name: "Classify",
		keepsDraft: true,
		examples: () =>
			/** @type {Draft[]} */ ([
				{
					text: "The soup was cold and the waiter was rude.",
					question: "Is this review positive or negative?",
					labels: "positive, negative",
				},
				{
					text: "A late goal sends the champions into the final.",
					question: "What is the topic of this headline?",
					labels: "sports, politics, science, business",
				},
				{
					text: "I was charged twice for one order.",
					question: "Which team should handle this ticket?",
					labels: "billing, shipping, accounts",
					examples: "My invoice is wrong. -> billing\nWhere is my parcel? -> shipping\nI cannot log in. -> accounts",
				},
			]),
		start: startTool(CLASSIFY, "Paste the text that needs a label."),
	},
	race: {
		name: "Race",
		examples: questions,
		start: (draft, thread) => thread.add(new Race(needed(draft, "prompt", ""))).start(),
	},
};
