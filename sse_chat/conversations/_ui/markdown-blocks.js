// The block structure of Markdown.
//
// A block parser takes `(lines, startIndex, context)`, and returns `{node, endIndex}`, or null if its block does not
// start at `startIndex`. `context.depth` counts the enclosing quotes and list items. `context.baseIndent` is the column
// of the content of the enclosing list item, or 0.

import { parseInline } from "./markdown-inline.js";
import {
  CODE_INDENT,
  findClosingFence,
  getIndent,
  isBlank,
  isMathStart,
  matchFence,
  parseFencedCode,
  parseIndentedCode,
  parseMath,
  removeIndent,
  skipBlankLines,
} from "./markdown-lines.js";
import { isTableStart, parseTable } from "./markdown-table.js";

const MAX_DEPTH = 12; // deeper quotes and lists are displayed as text
const HEADING = /^[ \t]*(#{1,6})[ \t]+(\S.*)/s;
const CODE_COMMENT = /^[ \t]*# [a-z]/; // directly after a line of text, this is not a heading
const THEMATIC_BREAK = /^(?:-{3,}|\*{3,}|_{3,}|\* \* \*|-(?: -){2,40})$/;
// ">>> x", ">= 3" and "> 50%" are not quotes.
const QUOTE_START = /^[ \t]*>(?:[\p{L}*]|[ \t]+(?:[^\s\d]|\d+[.)] ))/u;
const QUOTE_PREFIX = /^[ \t]*>(?!=) ?/;
// An item has content, and its number has at most 3 digits. The cron schedule "* * * * *" is not an item.
const LIST_MARKER = /^([ \t]*)(?:([-+•]|\*(?! \*[ /]))|(0|[1-9]\d{0,2})[.)])[ \t]+(?=\S)/;
const NUMERIC_EXPRESSION = /^[$€£(.]?\d(?!.*\p{L}{2})/su;
// After a blank line, a line with this prefix starts a new top-level block, whatever is appended to it.
const UNAMBIGUOUS_BLOCK_START = /^(?:[^\s\d*+•-]|\*\*)/;
const BLOCK_PARSERS = [parseFencedCode, parseList, parseIndentedCode, parseMath, parseHeading, parseBreak, parseQuote];

/**
 * Parse `text` into top-level blocks.
 *
 * @returns {{blocks: import("./markdown.js").MarkdownNode[], finishedBlockCount: number, finishedLength: number}}
 *   Appended text cannot change the first `finishedBlockCount` blocks. The next block starts at `finishedLength`.
 */
export function parseDocument(text) {
  const lines = text.split(/\r\n?|\n/);
  const lineOffsets = [0, ...text.matchAll(/\r\n?|\n/g).map((match) => match.index + match[0].length)];
  const completeLineCount = lines.length - 1;
  if (lines.at(-1) === "") lines.pop();
  const blocks = parseBlocks(lines, { depth: 0, baseIndent: 0 });
  // No parser reads beyond the second line of the next block, which may be the delimiter row of a table.
  const firstOpenIndex = blocks.findLastIndex(
    ({ startIndex }) =>
      startIndex + 2 <= completeLineCount ||
      (startIndex > 0 && isBlank(lines[startIndex - 1]) && UNAMBIGUOUS_BLOCK_START.test(lines[startIndex])),
  );
  return {
    blocks: blocks.map((block) => block.node),
    finishedBlockCount: Math.max(firstOpenIndex, 0),
    finishedLength: firstOpenIndex > 0 ? lineOffsets[blocks[firstOpenIndex].startIndex] : 0,
  };
}

/** Return the `node` and the `startIndex` of each block in `lines`. */
function parseBlocks(lines, context) {
  const blocks = [];
  let startIndex = skipBlankLines(lines, 0);
  while (startIndex < lines.length) {
    let block = null;
    for (const parseBlock of BLOCK_PARSERS) block ??= parseBlock(lines, startIndex, context);
    block ??= parseTable(lines, startIndex, (index) => isBlockStart(lines[index], context));
    block ??= parseParagraph(lines, startIndex, context);
    blocks.push({ node: block.node, startIndex });
    startIndex = skipBlankLines(lines, block.endIndex);
  }
  return blocks;
}

/** Return whether `line` starts a block that interrupts a paragraph or a table. */
function isBlockStart(line, context) {
  if (matchFence(line) || matchListMarker(line, context)) return true;
  if (getIndent(line) >= context.baseIndent + CODE_INDENT || CODE_COMMENT.test(line)) return false;
  return HEADING.test(line) || THEMATIC_BREAK.test(line.trim()) || isQuoteStart(line, context) || isMathStart(line);
}

function isParagraphContinuation(lines, index, context) {
  return !isBlank(lines[index]) && !isBlockStart(lines[index], context) && !isTableStart(lines, index);
}

function parseParagraph(lines, startIndex, context) {
  let endIndex = startIndex + 1;
  while (endIndex < lines.length && isParagraphContinuation(lines, endIndex, context)) endIndex++;
  const indent = context.baseIndent > 0 ? Math.max(context.baseIndent, getIndent(lines[startIndex])) : 0;
  return { node: buildParagraph(lines.slice(startIndex, endIndex), indent), endIndex };
}

function buildParagraph(lines, indent) {
  return { tag: "p", children: parseInline(lines.map((line) => removeIndent(line, indent).trimEnd()).join("\n")) };
}

function parseHeading(lines, startIndex) {
  const match = HEADING.exec(lines[startIndex].trimEnd());
  if (!match) return null;
  const [, marker, text] = match;
  const hasClosingMarker = marker.length > 1 && text.endsWith(` ${marker}`);
  const children = parseInline(hasClosingMarker ? text.slice(0, -marker.length).trimEnd() : text);
  return { node: { tag: `h${marker.length}`, children }, endIndex: startIndex + 1 };
}

function parseBreak(lines, startIndex) {
  if (!THEMATIC_BREAK.test(lines[startIndex].trim())) return null;
  return { node: { tag: "hr", children: [] }, endIndex: startIndex + 1 };
}

function isQuoteStart(line, context) {
  return context.depth < MAX_DEPTH && QUOTE_START.test(line);
}

function parseQuote(lines, startIndex, context) {
  if (!isQuoteStart(lines[startIndex], context)) return null;
  let endIndex = startIndex + 1;
  while (endIndex < lines.length && QUOTE_PREFIX.test(lines[endIndex])) endIndex++;
  const quotedLines = lines.slice(startIndex, endIndex).map((line) => line.replace(QUOTE_PREFIX, ""));
  const blocks = parseBlocks(quotedLines, { depth: context.depth + 1, baseIndent: 0 });
  return { node: { tag: "blockquote", children: blocks.map((block) => block.node) }, endIndex };
}

/** Return the list marker of `line`, or null. Its `contentLine` is `line` with spaces in place of the marker. */
function matchListMarker(line, context) {
  const match = context.depth < MAX_DEPTH && LIST_MARKER.exec(line);
  if (!match || THEMATIC_BREAK.test(line.trim())) return null;
  const [prefix, indentation, bullet, digits] = match;
  const indent = getIndent(line);
  if (context.baseIndent === 0 && indent >= CODE_INDENT) return null; // a nested list may have any indentation
  const contentIndent = indent + prefix.length - indentation.length;
  const contentLine = " ".repeat(contentIndent) + line.slice(prefix.length);
  return { tag: bullet ? "ul" : "ol", bullet, number: Number(digits), indent, contentIndent, contentLine };
}

/** Return the index after the last line of the item that starts with `marker` at `startIndex`. */
function findItemEnd(lines, startIndex, marker, context) {
  const itemContext = { depth: context.depth, baseIndent: marker.contentIndent };
  let index = startIndex;
  while (true) {
    // All lines of fenced code belong to the item, because models do not always indent them.
    const fence = matchFence(matchListMarker(lines[index], itemContext)?.contentLine ?? lines[index]);
    const endIndex = (fence ? findClosingFence(lines, index, fence) : index) + 1;
    index = skipBlankLines(lines, endIndex);
    if (index >= lines.length) return Math.min(endIndex, lines.length);
    const extraIndent = getIndent(lines[index]) - marker.indent;
    const isSibling = extraIndent < 2 && matchListMarker(lines[index], itemContext)?.tag === marker.tag;
    const isIndented = extraIndent > 0 && !isSibling;
    if (isIndented) continue;
    if (fence || index > endIndex || !isParagraphContinuation(lines, index, itemContext)) return endIndex;
  }
}

function parseList(lines, startIndex, context) {
  let marker = matchListMarker(lines[startIndex], context);
  if (!marker) return null;
  const { tag } = marker;
  const items = [];
  let index = startIndex;
  let endIndex;
  while (marker?.tag === tag) {
    endIndex = findItemEnd(lines, index, marker, context);
    items.push({ ...marker, lines: [marker.contentLine, ...lines.slice(index + 1, endIndex)] });
    index = skipBlankLines(lines, endIndex);
    marker = index < lines.length ? matchListMarker(lines[index], context) : null;
  }
  if (tag === "ul" && context.depth === 0 && mayBulletsBeSigns(items)) {
    return { node: buildParagraph(lines.slice(startIndex, endIndex), 0), endIndex };
  }
  const node = { tag, children: items.map((item) => buildListItem(item, context)) };
  if (tag === "ol") setItemNumbers(node, items.map((item) => item.number));
  return { node, endIndex };
}

/** Return whether the bullets of `items` may be content: the sign in "- 5" or "+ b", or the prefixes of a diff. */
function mayBulletsBeSigns(items) {
  const bullets = new Set(items.map((item) => item.bullet));
  if (items.length > 1) return bullets.has("+") && bullets.has("-");
  return bullets.has("+") || NUMERIC_EXPRESSION.test(items[0].contentLine.trim());
}

/** Return an `li` node. Its first paragraph is never wrapped in `p`, so later lines do not replace its DOM nodes. */
function buildListItem(item, context) {
  const blocks = parseBlocks(item.lines, { depth: context.depth + 1, baseIndent: item.contentIndent });
  const children = blocks.flatMap(({ node }, index) => (index === 0 && node.tag === "p" ? node.children : [node]));
  return { tag: "li", children };
}

/** Make `listNode` display `numbers` as written. If all of them are 1, the items are numbered consecutively. */
function setItemNumbers(listNode, numbers) {
  if (numbers.every((number) => number === 1)) return;
  if (numbers[0] !== 1) listNode.attributes = { start: String(numbers[0]) };
  for (const [index, number] of numbers.entries()) {
    if (index > 0 && number !== numbers[index - 1] + 1) listNode.children[index].attributes = { value: String(number) };
  }
}
