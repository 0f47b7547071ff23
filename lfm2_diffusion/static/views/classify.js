/** @import { Tool } from "./result.js" */
import { each, list, number, optional, text } from "../sharing/checks.js";
import { count, element, meter } from "../ui/dom.js";
import { examplesOf, isExample, labelsOf } from "./labels.js";
import { typed } from "./lists.js";
import { isOneText } from "./result.js";

/** Of a long list, the other labels are folded away. */
const SHOWN_LABELS = 8;

/** A bar for each label. @type {Tool<Classification, Classified>} */
export const CLASSIFY = {
	view: "classify",
	waiting: "Scoring each label…",

	requestOf(draft) {
		const labels = labelsOf(draft.labels);
		const examples = examplesOf(draft.examples ?? "", labels);
		const question = draft.question || "What is this text about?";
		return { question, labels, texts: [draft.text], ...(examples.length && { examples }) };
	},

	draftOf({ texts, question, labels, examples = [] }) {
		const lines = examples.map(({ text, label }) => `${text} -> ${label}`).join("\n");
		return {
			text: texts[0],
			question,
			labels: typed(labels, labels.join(", "), labelsOf),
			examples: typed(examples, lines, (lines) => examplesOf(lines, labels)),
		};
	},

	isRequest: (request) =>
		isOneText(request?.texts) &&
		text(request.question) &&
		list(text)(request.labels) &&
		request.examples !== null &&
		optional(list(isExample))(request.examples),
	isFound: (found) => text(found?.label) && each(number)(found.scores),
	titleOf: ({ question, examples }) => question + (examples?.length ? ` (${count(examples.length, "example")})` : ""),
	textOf: ({ label }) => label,

	draw({ scores }) {
		const ranked = Object.entries(scores).sort(([, one], [, other]) => other - one);
		const rows = ranked.map(([name, share]) => meter(name, share));
		const rest = rows.splice(SHOWN_LABELS);
		const summary = element("summary", {}, count(rest.length, "more label"));
		return [
			element("ul", "meters", ...rows),
			element("details", { hidden: !rest.length }, summary, element("ul", "meters", ...rest)),
			element("p", "remark", "Shares among these labels: one wins even if none fits."),
		];
	},
};
