import * as smd from "../vendor/smd.js";

const ITEM = /(?:[-*+]|\d+[.)]) /.source;
/** The parser drops an indent. Only in and under a list or a quote is it markup. */
const INDENT = `^(?<!^ *${ITEM}.*\\n(?:[ \\t].*\\n|\\n)*)[ \\t]+(?=\\S)(?!${ITEM}|> )`;
/** Marks that are closed, and stand clear of words and numbers. `inner` is text again. */
/** A line that no prose has. In a text with one, a # begins a comment and no heading. */
const CODE =
	/^[ \t]*(?:(?:def|class|for|if|while) .*:|(?:import|from) [\w.]+.*|[\w.[\]]+ ?[-+*]?= .*|.*[;{}]|[\w.]+\(.*\))$/m;
const MARKUP = [
	/^ *```[\s\S]*?(?:^ *```|(?![\s\S]))|`[^`\n]+`|^ *\* /,
	/^\|(?=.*\| *$)|(?<=^\|.*)\|(?=(?:.*\|)? *$)/,
	/(?<![\w*])(?<open>\*{1,3}|~~)(?<inner>[^\s*](?:[^*\n]*?[^\s*])?)\k<open>(?![\w*])/,
	/(?<!!)\[[^[\]\n]+\]\((?:https?:\/\/|mailto:)[^\s)]+\)/,
	new RegExp(`(?<mark>${/[*_~`[\]$\\<|]/.source}|${INDENT})`),
];
const MARKS = new RegExp(MARKUP.map(({ source }) => source).join("|"), "gm");
const HIDDEN = 0xdc00;

/** @param {string} text @param {number} by */
const shift = (text, by) => text.replace(/./g, (character) => String.fromCharCode(character.charCodeAt(0) + by));

/**
 * The parser is made for streams, so it takes any mark for the start of something, and drops it. Those that are
 * plain text, as in 2*3*4 or x[0], pass through it as lone surrogates.
 * @param {string} text @returns {string}
 */
const hide = (text) =>
	text.replace(MARKS, (all, open, inner, mark) =>
		mark ? shift(mark, HIDDEN) : inner ? open + hide(inner) + open : all,
	);

/** A comment outside a fence keeps its #.  @param {string} text */
function withComments(text) {
	const fenced = /^ *```[\s\S]*?(?:^ *```|(?![\s\S]))/.source;
	const mark = CODE.test(text.replace(new RegExp(fenced, "gm"), "")) ? "#+" : "#(?= [a-z].*\\n.)";
	return text.replace(new RegExp(`${fenced}|(?<=^ *)(${mark})`, "gm"), (all, hash) =>
		hash ? shift(hash, HIDDEN) : all,
	);
}

/** @param {string} text */
const unhide = (text) => text.replace(/[\udc09-\udc7f]/gu, (mark) => shift(mark, -HIDDEN));

/** @param {HTMLElement} node @param {string} text */
export function renderMarkdown(node, text) {
	node.replaceChildren();
	const renderer = smd.default_renderer(node);
	const parser = smd.parser({
		...renderer,
		add_token: (data, type) => renderer.add_token(data, type === smd.IMAGE ? smd.LINK : type),
		add_text: (data, text) => renderer.add_text(data, unhide(text)),
		set_attr(data, name, value) {
			const isSafe = name === smd.START || (name === smd.HREF && /^(https?:\/\/|mailto:)/.test(value));
			if (isSafe) renderer.set_attr(data, name, unhide(value));
		},
	});
	smd.parser_write(parser, `${hide(withComments(text))}\n`);
	smd.parser_end(parser);
	for (const link of node.querySelectorAll("a")) Object.assign(link, { target: "_blank", rel: "noreferrer" });
}
