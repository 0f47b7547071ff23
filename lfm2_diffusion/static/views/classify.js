/** @import { Tool } from "./result.js" */
import { each, list, number, optional, text } from "../sharing/checks.js";
import { count, element, meter } from "../ui/dom.js";
import { isOneText, typed } from "./result.js";

/** Of a long list, the other labels are folded away. */
const SHOWN_LABELS = 8;

/** A bar for each label. @type {Tool<Classification, Classified>} */
export const CLASSIFY = {
	view: "classify",
	waiting: "Scoring each label…",

	requestOf: ({ text, question, labels, examples }) => ({
		question: question || "What is this text about?",
		labels: labels ?? "",
		texts: [text],
		...(examples && { examples }),
	}),

	draftOf: ({ texts, question, labels, examples = "" }) => ({
		text: texts[0],
		question,
		labels: typed(labels),
		examples:
			typeof examples === "string" ? examples : examples.map(({ text, label }) => `${text} -> ${label}`).join("\n"),
	}),

	isRequest: (request) =>
		isOneText(request?.texts) &&
		text(request.question) &&
		(text(request.labels) || list(text)(request.labels)) &&
		(request.examples === undefined ||
			text(request.examples) ||
			list((example) => text(example?.text) && text(example.label))(request.examples)),
	isReply: ({ results: [found], examples }) =>
		text(found?.label) && each(number)(found.scores) && optional(number)(examples),
	titleOf({ question, examples }, reply) {
		const shown = Array.isArray(examples) ? examples.length : reply?.examples;
		return question + (shown ? ` (${count(shown, "example")})` : "");
	},
	textOf: ({ label }) => label,

	draw({ results: [{ scores }] }) {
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
