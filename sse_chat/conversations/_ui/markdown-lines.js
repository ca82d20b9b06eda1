// Indentation, and the blocks whose lines are displayed verbatim: fenced code, indented code and display math.

const TAB_WIDTH = 4;
export const CODE_INDENT = 4;
// The lookahead after tildes excludes the "~~~~^^^" of a Python traceback.
const OPENING_FENCE = /^[ \t]*(?:(`{3,})([^`]*)|(~{3,})(?= ?[a-z]| *$)([^~]*))$/i;
const MARKDOWN_INFO = /^(?:markdown|md)$/i;
const MATH_START = /^\s*(?:\$\$|\\\[)/;
const MATH_END = /\$\$|\\\]/;

export function isBlank(line) {
  return !/\S/.test(line);
}

/** Return the index of the first line from `index` that is not blank, or `lines.length`. */
export function skipBlankLines(lines, index) {
  while (index < lines.length && isBlank(lines[index])) index++;
  return index;
}

/** Return the width in columns and the length in characters of the indentation of `line`, up to `maxWidth`. */
function measureIndent(line, maxWidth) {
  let width = 0;
  let length = 0;
  while (line[length] === " " || line[length] === "\t") {
    const nextWidth = width + (line[length] === " " ? 1 : TAB_WIDTH - (width % TAB_WIDTH));
    if (nextWidth > maxWidth) break;
    width = nextWidth;
    length++;
  }
  return { width, length };
}

export function getIndent(line) {
  return measureIndent(line, Infinity).width;
}

export function removeIndent(line, maxWidth) {
  return line.slice(measureIndent(line, maxWidth).length);
}

/** Return the `marker`, the `info` string and the `indent` of the code fence in `line`, or null. */
export function matchFence(line) {
  const match = OPENING_FENCE.exec(line);
  return match && { marker: match[1] ?? match[3], info: (match[2] ?? match[4]).trim(), indent: getIndent(line) };
}

/** Return the index of the line that closes `fence`, which opens at `startIndex`, or `lines.length`. */
export function findClosingFence(lines, startIndex, fence) {
  // Models nest fences of equal length in a Markdown example.
  const allowsNesting = MARKDOWN_INFO.test(fence.info);
  let isInNestedFence = false;
  for (let index = startIndex + 1; index < lines.length; index++) {
    const candidate = matchFence(lines[index]);
    if (!candidate?.marker.startsWith(fence.marker) || candidate.indent >= fence.indent + CODE_INDENT) continue;
    if (!candidate.info && !isInNestedFence) return index;
    isInNestedFence = allowsNesting && candidate.info !== "";
  }
  return lines.length;
}

/** Return a code block. At most `maxIndent` columns are removed, and the same number from each line. */
function buildCodeBlock(codeLines, info, maxIndent) {
  const nonBlankLines = codeLines.filter((line) => !isBlank(line));
  const indent = nonBlankLines.reduce((width, line) => Math.min(width, getIndent(line)), maxIndent);
  const code = codeLines.map((line) => removeIndent(line, indent)).join("\n");
  const children = [{ tag: "pre", children: [{ tag: "code", children: [code] }] }];
  if (info) children.unshift({ tag: "div", attributes: { class: "code-info" }, children: [info] });
  return { tag: "div", attributes: { class: "code-block" }, children };
}

export function parseFencedCode(lines, startIndex) {
  const fence = matchFence(lines[startIndex]);
  if (!fence) return null;
  const closingIndex = findClosingFence(lines, startIndex, fence);
  const node = buildCodeBlock(lines.slice(startIndex + 1, closingIndex), fence.info, fence.indent);
  return { node, endIndex: Math.min(closingIndex + 1, lines.length) };
}

/** Parse indented code. The indentation is kept, because the lines may continue unfenced code in a paragraph. */
export function parseIndentedCode(lines, startIndex, { baseIndent }) {
  let endIndex = startIndex;
  let index = startIndex;
  while (index < lines.length && getIndent(lines[index]) >= baseIndent + CODE_INDENT) {
    endIndex = index + 1;
    index = skipBlankLines(lines, endIndex);
  }
  if (endIndex === startIndex) return null;
  return { node: buildCodeBlock(lines.slice(startIndex, endIndex), "", baseIndent), endIndex };
}

/** Return whether `line` opens LaTeX display math that continues on the next line. */
export function isMathStart(line) {
  return MATH_START.test(line) && !MATH_END.test(line.replace(MATH_START, ""));
}

/** Parse display math as plain text, so that a line such as "- b" is not a list item. A blank line ends it too. */
export function parseMath(lines, startIndex) {
  if (!isMathStart(lines[startIndex])) return null;
  const indent = getIndent(lines[startIndex]);
  const children = [removeIndent(lines[startIndex], indent)];
  let endIndex = startIndex + 1;
  while (endIndex < lines.length && !isBlank(lines[endIndex])) {
    const line = lines[endIndex++];
    children.push({ tag: "br", children: [] }, removeIndent(line, indent));
    if (MATH_END.test(line)) break;
  }
  return { node: { tag: "p", children }, endIndex };
}
