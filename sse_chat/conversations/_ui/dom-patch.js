// In-place DOM updates. Nodes that are kept retain the selection, the focus and their scroll position.

/** Give `currentNode` the attributes and the content of `newNode`, which has the same `nodeName` and is consumed. */
function patchNode(currentNode, newNode) {
  if (currentNode instanceof Text) {
    patchText(currentNode, newNode.data);
    return;
  }
  for (const name of currentNode.getAttributeNames()) {
    if (!newNode.hasAttribute(name)) currentNode.removeAttribute(name);
  }
  for (const { name, value } of newNode.attributes) {
    if (currentNode.getAttribute(name) !== value) currentNode.setAttribute(name, value);
  }
  patchChildren(currentNode, [...newNode.childNodes]);
}

/**
 * Make the children of `parent` equal to `newChildren`, and change only the parts that differ.
 *
 * @param {Element} parent
 * @param {Node[]} newChildren
 * @param {?Node} previousChild If set, only the children after it are patched.
 * @returns {Node[]} For each of `newChildren`, the child of `parent` that now represents it.
 */
export function patchChildren(parent, newChildren, previousChild = null) {
  const patchedChildren = [];
  let currentChild = previousChild ? previousChild.nextSibling : parent.firstChild;
  for (const newChild of newChildren) {
    let patchedChild = newChild;
    if (!currentChild) {
      parent.append(newChild);
    } else if (currentChild.nodeName !== newChild.nodeName) {
      currentChild.replaceWith(newChild);
    } else {
      if (!currentChild.isEqualNode(newChild)) patchNode(currentChild, newChild);
      patchedChild = currentChild;
    }
    patchedChildren.push(patchedChild);
    currentChild = patchedChild.nextSibling;
  }
  while (currentChild) {
    const extraChild = currentChild;
    currentChild = extraChild.nextSibling;
    extraChild.remove();
  }
  return patchedChildren;
}

/** Set the data of `textNode` to `newText`. A selection within the common prefix is preserved. */
function patchText(textNode, newText) {
  const currentText = textNode.data;
  let commonPrefixLength = 0;
  while (commonPrefixLength < currentText.length && currentText[commonPrefixLength] === newText[commonPrefixLength]) {
    commonPrefixLength++;
  }
  textNode.replaceData(commonPrefixLength, currentText.length, newText.slice(commonPrefixLength));
}
