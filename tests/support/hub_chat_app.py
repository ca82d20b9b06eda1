"""A Flask application for `useChat` that stores its own history, with a `StreamHub` and no `ConversationService`."""

import os
import uuid
from functools import partial

from flask import Flask, request, session
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.exc import IntegrityError

from sse_chat import BusyError, ChatError, ConfigError, ToolError, ToolLoop, Workflow, providers
from sse_chat.wsgi import RelayMiddleware, StreamHub, from_ui_messages

app = Flask(__name__)
app.wsgi_app = RelayMiddleware(app.wsgi_app)
app.config.update(SECRET_KEY=os.environ["SECRET_KEY"], SQLALCHEMY_DATABASE_URI=os.environ["DATABASE_URL"])
db = SQLAlchemy(app)
model = providers.create(os.environ["MODEL"], base_url=os.environ.get("BASE_URL"))
hub = StreamHub()


class Article(db.Model):
    text = db.Column(db.Text, primary_key=True)


class Order(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    owner = db.Column(db.Text)
    status = db.Column(db.Text)


class Turn(db.Model):
    id = db.Column(db.Integer, primary_key=True)
    owner = db.Column(db.Text)
    chat = db.Column(db.Text)
    message = db.Column(db.JSON)
    question_index = db.Column(db.Integer)  # unique, so that only one of two concurrent posts is stored
    is_incomplete = db.Column(db.Boolean)
    __table_args__ = (db.UniqueConstraint(owner, chat, question_index),)


def get_owner():
    return session.setdefault("user", uuid.uuid4().hex)


def query_turns(owner, chat):
    return Turn.query.filter_by(owner=owner, chat=chat).order_by(Turn.id)


def save_response(owner, chat, result, error):
    db.session.add_all(
        Turn(owner=owner, chat=chat, message=m, is_incomplete=not result.is_whole) for m in result.messages
    )
    db.session.commit()


def search_articles(word):
    with db.session.begin():  # releases the connection before the model call
        return [article.text for article in Article.query.filter(Article.text.icontains(word)).limit(3)]


def look_up_order(owner, number: int) -> str:
    """Get the status of one of the customer's orders."""
    with db.session.begin():
        if order := Order.query.filter_by(owner=owner, id=number).first():
            return order.status
    raise ToolError("The customer has no such order.")


def refund_order(owner, number: int) -> str:
    """Refund an order that has been delivered."""
    with db.session.begin():
        if Order.query.filter_by(owner=owner, id=number, status="delivered").update({"status": "refunded"}):
            return "Refunded."
    raise ToolError("The customer has no such delivered order.")


def answer_question(owner, run, request):
    run.send("status", {"text": "Searching"})
    word = model.chat(f"Reply with one word to search for: {request.messages[-1]['content']}").content
    run.send("sources", articles := search_articles(word.strip()))
    tools = [partial(look_up_order, owner), partial(refund_order, owner)]
    run.answer(ToolLoop(model, tools), request.messages, system=f"You are a shop's support. It says: {articles}")


@app.post("/api/chat")
def post_question():
    owner = get_owner()
    posted = request.json
    chat = str(posted.get("id"))
    question = [turn for turn in from_ui_messages(posted.get("messages"))[-1:] if turn["role"] == "user"]
    if not question or not isinstance(question[0]["content"], str) or posted.get("trigger") == "regenerate-message":
        return {"error": "Send a new question, as text."}, 400
    question_index = query_turns(owner, chat).filter(Turn.question_index >= 0).count()
    if hub.find(chat, owner=owner):
        return build_conflict_response()
    db.session.add(Turn(owner=owner, chat=chat, message=question[0], question_index=question_index))
    stream_id = hub.start(
        Workflow(partial(answer_question, owner)),
        [turn.message for turn in query_turns(owner, chat)],
        owner=owner,
        key=chat,
        on_end=partial(save_response, owner, chat),
    )
    db.session.commit()  # after hub.start, so that a request that reads the question also finds its stream
    return hub.relay(stream_id, owner=owner, format="ai-sdk")


@app.get("/api/chat/<chat>/stream")
def resume_response(chat):
    stream_id = hub.find(chat, owner=get_owner())
    return hub.relay(stream_id, owner=get_owner(), format="ai-sdk") if stream_id else ("", 204)


@app.post("/api/chat/<chat>/stop")
def stop_response(chat):
    stream_id = hub.find(chat, owner=get_owner())
    return {"stopped": bool(stream_id) and hub.cancel(stream_id, owner=get_owner())}


@app.get("/api/chat/<chat>")
def list_messages(chat):
    return [
        {
            "id": str(turn.id),
            "role": role,
            "parts": [{"type": "text", "text": text}],
            "metadata": {"incomplete": turn.is_incomplete},
        }
        for turn in query_turns(get_owner(), chat)
        if (role := turn.message["role"]) != "tool" and (text := turn.message["content"])
    ]


@app.errorhandler(IntegrityError)
def build_conflict_response(error=None):
    return {"error": "Wait for the answer, or stop it."}, 409


@app.errorhandler(ChatError)
def build_error_response(error):
    return {"error": type(error).__name__}, {ConfigError: 400, BusyError: 503}.get(type(error), 502)
