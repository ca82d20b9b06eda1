"""A Django project with `sse_chat.django`, the admin, strict middleware, and `ATOMIC_REQUESTS` on two aliases.

Environment variables: DJANGO_DATABASE (an entry of `DATABASES`, as JSON), BASE_URL, and optionally USE_RELAY and
DJANGO_EXTRA_SETTINGS (a JSON object).
"""

import json
import os

import django
from django.conf import settings
from django.contrib import admin, auth
from django.contrib.auth.decorators import login_not_required
from django.core.management import call_command
from django.core.wsgi import get_wsgi_application
from django.db import connections
from django.http import HttpResponse
from django.urls import include, path

from sse_chat import FunctionTool, ToolLoop, providers
from sse_chat.conversations import ConversationService
from sse_chat.django import DjangoConversationStore, create_urlpatterns
from sse_chat.wsgi import RelayMiddleware

database_settings = {**json.loads(os.environ["DJANGO_DATABASE"]), "ATOMIC_REQUESTS": True}
settings.configure(
    SECRET_KEY="test",
    ALLOWED_HOSTS=["127.0.0.1"],
    ROOT_URLCONF=__name__,
    STATIC_URL="/static/",
    DATABASES={"default": {**database_settings}, "chat": {**database_settings}},
    INSTALLED_APPS=[
        *(f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "messages", "sessions")),
        "sse_chat.django",
    ],
    MIDDLEWARE=[
        "django.middleware.gzip.GZipMiddleware",
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.middleware.common.CommonMiddleware",
        "django.middleware.csrf.CsrfViewMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "django.contrib.auth.middleware.LoginRequiredMiddleware",
        "django.contrib.messages.middleware.MessageMiddleware",
    ],
    TEMPLATES=[
        {
            "BACKEND": "django.template.backends.django.DjangoTemplates",
            "APP_DIRS": True,
            "OPTIONS": {
                "context_processors": [
                    "django.template.context_processors.request",
                    "django.contrib.auth.context_processors.auth",
                    "django.contrib.messages.context_processors.messages",
                ]
            },
        }
    ],
    **json.loads(os.environ.get("DJANGO_EXTRA_SETTINGS", "{}")),
)
django.setup()


def create_user(name: str) -> str:
    """Create a user."""
    auth.get_user_model().objects.create_user(name)
    return f"Created <i>{name}</i>"


@login_not_required
def log_in_user(request, name):
    user, _ = auth.get_user_model().objects.get_or_create(username=name, is_staff=True, is_superuser=True)
    auth.login(request, user)
    return HttpResponse(str(user.pk))


@login_not_required
def get_header_owner(request):
    return request.headers.get("X-Owner")


def check_user_exists(request, name):
    return HttpResponse(str(auth.get_user_model().objects.filter(username=name).exists()))


model = providers.create("openai-compatible/m", base_url=os.environ["BASE_URL"])
tool_loop = ToolLoop(model, [FunctionTool(create_user, requires_approval=True)])
service = ConversationService(tool_loop, DjangoConversationStore("chat"))
urlpatterns = [
    path("api/chat", include(create_urlpatterns(service))),
    path("api/chatbot", lambda request: HttpResponse("chatbot")),
    path("teams/<team>/", include([path("chat/", include((create_urlpatterns(service), "team")))])),
    path("header", include(create_urlpatterns(service, get_header_owner))),
    path("name", include(create_urlpatterns(service, lambda request: str(request.user)))),
    path("login/<name>", log_in_user),
    path("users/<name>", check_user_exists),
    path("admin/", admin.site.urls),
]
call_command("migrate", verbosity=0)
connections.close_all()
app = get_wsgi_application()
if os.environ.get("USE_RELAY"):
    app = RelayMiddleware(app)
