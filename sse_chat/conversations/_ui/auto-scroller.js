// Keeps the latest text visible, unless the user is reading or selecting earlier text.
import { createButton } from "./dom.js";

const STOP_DISTANCE_PX = 1;
const RESUME_DISTANCE_PX = 24;
const PAGE_SCROLL_FRACTION = 0.9;

/** The controller of the scroll position of `viewport`, whose only child is `content`. */
export class AutoScroller {
  jumpButton = createButton("Jump to latest", () => this.jumpToEnd(), { className: "jump", hidden: true });
  #viewport;
  #isFollowing = true;
  #previousScrollTop = 0;

  constructor(viewport, content) {
    this.#viewport = viewport;
    const observer = new ResizeObserver(() => this.#handleResize());
    observer.observe(viewport);
    observer.observe(content);
    viewport.addEventListener("scroll", () => this.#handleScroll());
    // A smooth scroll has not changed scrollTop when it starts, and following the text would cancel it.
    viewport.addEventListener("wheel", (event) => event.deltaY < 0 && this.suspendFollowing(), { passive: true });
    viewport.addEventListener("touchmove", () => this.suspendFollowing(), { passive: true });
    viewport.addEventListener("touchend", () => this.#resumeAtEnd(), { passive: true });
  }

  jumpToEnd() {
    this.#isFollowing = true;
    this.#handleResize();
  }

  /** Stop following the text, until the user returns to the end. */
  suspendFollowing() {
    if (this.#viewport.scrollTop > 0) this.#isFollowing = false;
  }

  /** Scroll for the `keydown` event `event`. PageUp and PageDown also work while the user types a message. */
  handleKey(event) {
    const { target, key } = event;
    const isInput = target instanceof HTMLTextAreaElement;
    if ((key === "PageUp" || key === "PageDown") && !(isInput && target.scrollHeight > target.clientHeight)) {
      event.preventDefault();
      this.#viewport.scrollTop += (key === "PageUp" ? -1 : 1) * PAGE_SCROLL_FRACTION * this.#viewport.clientHeight;
      this.#handleScroll();
    } else if (!isInput && key === "End") {
      event.preventDefault(); // a smooth scroll would stop at the position that was the end when it started
      this.jumpToEnd();
    } else if (!isInput && (key === "ArrowUp" || key === "Home")) {
      this.suspendFollowing();
    }
  }

  /** Suspend following if the user has selected text in the viewport, because moving text cannot be selected. */
  handleSelectionChange() {
    const [range] = getSelection().getComposedRanges({ shadowRoots: [this.#viewport.getRootNode()] });
    if (range && !range.collapsed && this.#viewport.contains(range.startContainer)) this.suspendFollowing();
  }

  get #distanceToEnd() {
    return this.#viewport.scrollHeight - this.#viewport.scrollTop - this.#viewport.clientHeight;
  }

  #resumeAtEnd() {
    if (this.#distanceToEnd < RESUME_DISTANCE_PX) this.#isFollowing = true;
  }

  #handleScroll() {
    const { scrollTop } = this.#viewport;
    if (scrollTop < this.#previousScrollTop && this.#distanceToEnd > STOP_DISTANCE_PX) this.#isFollowing = false;
    else if (scrollTop > this.#previousScrollTop) this.#resumeAtEnd();
    this.#previousScrollTop = scrollTop;
    this.#updateJumpButton();
  }

  #handleResize() {
    if (this.#isFollowing) this.#viewport.scrollTop = this.#viewport.scrollHeight;
    this.#previousScrollTop = this.#viewport.scrollTop;
    this.#updateJumpButton();
  }

  #updateJumpButton() {
    this.jumpButton.hidden = this.#isFollowing || this.#distanceToEnd < RESUME_DISTANCE_PX;
  }
}
