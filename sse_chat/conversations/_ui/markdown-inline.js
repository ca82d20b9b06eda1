// The inline syntax of Markdown: code spans, links and line breaks. HTML, entities and LaTeX are text.
//
// A backslash disables the syntax character after it, but is always displayed, because paths, regular expressions and
// LaTeX contain the same sequences as Markdown escapes. Each repetition in a pattern either stops where the next match
// could start or has an upper bound, so that the time is linear.

import { EmphasisBuilder } from "./markdown-emphasis.js";

export const MATH_SPAN = [
  String.raw`\\\((?:(?!\\[()]).){1,500}\\\)`,
  String.raw`\\\[(?:(?!\\[\[\]]).){1,500}\\\]`,
  String.raw`\$\$[^$\n]{1,500}\$\$`,
  String.raw`\$(?![\s\d])(?:(?!\*\*|\]\()[^$\x60\n]){1,500}(?<!\s)\$(?!\w)`,
].join("|");
const TOKEN = new RegExp(
  String.raw`${MATH_SPAN}|\\(?:\*+|[\\_~\[<])|\n|\x60+|\*+|_+|~+|!?\[|<|(?<![a-z\d])https?://`,
  "gi",
);

const LINK_LABEL = String.raw`(?<label>(?:[^\[\]\n]|\[[^\[\]\n]*\]){0,1000})`;
const LINK_URL = String.raw`(?:<(?<enclosedUrl>[^<>\n]+)>|(?<url>(?:[^\s()]|\([^\s()]*\)){1,4000}))`;
const LINK_TITLE = String.raw`(?: +(?:"(?<title>[^"\n]*)"|'(?<singleQuotedTitle>[^'\n]*)'))?`;
const INLINE_LINK = new RegExp(String.raw`!?\[${LINK_LABEL}\]\( ?${LINK_URL}${LINK_TITLE} ?\)`, "y");
const AUTOLINK = /<(?:(?<url>[a-z]+:[^\s<>]+)|(?<email>[\w.+-]+@[\w-]+\.[\w.-]+))>/iy;
const ALLOWED_URL = /^(?:https?:\/\/|mailto:)\S/i;

// A bare URL ends at non-ASCII punctuation, at "**", and at a CJK character that directly follows an ASCII word.
const CJK_CHARACTER = String.raw`[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]`;
const URL_CHARACTER = String.raw`(?!\*\*|~~|(?<=[a-zA-Z\d.,)])${CJK_CHARACTER})[\p{L}\p{M}\p{N}!#$%&'*+,./:;=?@_~-]`;
const BARE_URL = new RegExp(
  String.raw`(?:${URL_CHARACTER}|\((?:${URL_CHARACTER}){0,200}\)|\[(?:${URL_CHARACTER}){0,200}\]){1,4000}`,
  "uy",
);
const TRAILING_PUNCTUATION = ".,:;!?'*~";

/** Return a map from the start index of each backtick run to the end index of the next equal run. */
export function findCodeSpans(text) {
  const endsByStart = new Map();
  if (!text.includes("`")) return endsByStart;
  const startsByRun = new Map();
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (startsByRun.has(run)) endsByStart.set(startsByRun.get(run), index + run.length);
    // A backtick that is escaped, between spaces or used as an apostrophe can close a span, but cannot open one.
    const isLiteral = /^(?:\\| ` |[a-z]`[a-z])/i.test(text.slice(Math.max(index - 1, 0), index + 2));
    if (isLiteral) startsByRun.delete(run);
    else startsByRun.set(run, index);
  }
  return endsByStart;
}

/**
 * Parse the text of a paragraph, a heading or a table cell.
 *
 * @param {string} text
 * @param {boolean} allowsLinks False within the label of a link.
 * @returns {import("./markdown.js").MarkdownNode[]}
 */
export function parseInline(text, allowsLinks = true) {
  const builder = new EmphasisBuilder(text);
  const codeSpanEnds = findCodeSpans(text);
  let index = 0;
  for (let match = matchAtIndex(TOKEN, text, index); match; match = matchAtIndex(TOKEN, text, index)) {
    const { 0: token, index: tokenIndex } = match;
    builder.appendNode(text.slice(index, tokenIndex));
    index = tokenIndex + token.length;
    if (token === "\n") {
      builder.appendLineBreak();
    } else if ("*_~".includes(token[0])) {
      builder.appendDelimiter(token, tokenIndex);
    } else if (codeSpanEnds.has(tokenIndex)) {
      index = codeSpanEnds.get(tokenIndex);
      builder.appendNode(buildCodeSpan(text.slice(tokenIndex + token.length, index - token.length)));
    } else {
      const link = allowsLinks ? parseLink(text, token, tokenIndex) : null;
      for (const node of link?.nodes ?? [token]) builder.appendNode(node);
      index = link?.endIndex ?? index;
    }
  }
  builder.appendNode(text.slice(index));
  return builder.nodes;
}

function matchAtIndex(pattern, text, index) {
  pattern.lastIndex = index;
  return pattern.exec(text);
}

/** Return a `code` node. The spaces that separate the delimiters from a backtick in `code` are removed. */
function buildCodeSpan(code) {
  const isPadded = code.includes("`") && code.startsWith(" ") && code.endsWith(" ");
  return { tag: "code", children: [isPadded ? code.slice(1, -1) : code] };
}

/** Return the `nodes` and the `endIndex` of the link that starts with `token` at `index`, or null. */
function parseLink(text, token, index) {
  if (token === "[" || token === "![") return parseInlineLink(text, index);
  if (token === "<") return parseAutolink(text, index);
  return token.endsWith("://") ? parseBareUrl(text, index) : null;
}

function isAllowedUrl(url) {
  return ALLOWED_URL.test(url) && URL.canParse(url);
}

function buildLink(href, children, title) {
  const attributes = { href, target: "_blank", rel: "noopener noreferrer" };
  if (title) attributes.title = title;
  return { tag: "a", attributes, children };
}

/** Parse "[label](url)". An image becomes a link too, so that a response cannot make the browser send a request. */
function parseInlineLink(text, index) {
  const match = matchAtIndex(INLINE_LINK, text, index);
  if (!match) return null;
  const { label, enclosedUrl, url = enclosedUrl, title, singleQuotedTitle } = match.groups;
  if (!isAllowedUrl(url)) return null;
  const nodes = [buildLink(url, label.trim() ? parseInline(label, false) : [url], title ?? singleQuotedTitle)];
  const startsWithExclamation = text[index] === "!" && /[\p{L}\p{N}]/u.test(text[index - 1] ?? "");
  if (startsWithExclamation) nodes.unshift("!");
  return { nodes, endIndex: index + match[0].length };
}

function parseAutolink(text, index) {
  const match = matchAtIndex(AUTOLINK, text, index);
  if (!match) return null;
  const { email, url = `mailto:${email}` } = match.groups;
  return isAllowedUrl(url) ? { nodes: [buildLink(url, [email ?? url])], endIndex: index + match[0].length } : null;
}

function parseBareUrl(text, index) {
  let endIndex = index + matchAtIndex(BARE_URL, text, index)[0].length;
  while (TRAILING_PUNCTUATION.includes(text[endIndex - 1])) endIndex--;
  const url = text.slice(index, endIndex);
  return { nodes: [isAllowedUrl(url) ? buildLink(url, [url]) : url], endIndex };
}
