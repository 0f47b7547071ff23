import { Marked } from "./vendor/marked.js";

const markdown = new Marked({
	breaks: true,
	// With these two rules off, HTML is never recognised and is escaped like any other text.
	tokenizer: { html: () => undefined, tag: () => undefined },
	renderer: {
		image({ tokens }) {
			return this.parser.parseInline(tokens);
		},
		link({ href, tokens }) {
			return /^(https?:\/\/|mailto:)/i.test(href) ? false : this.parser.parseInline(tokens);
		},
		checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
	},
});

/** The only place where the page parses HTML. @param {HTMLElement} node @param {string} text */
export function renderMarkdown(node, text) {
	node.innerHTML = markdown.parse(text, { async: false });
	for (const link of node.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
}
