"""Version 1 of the tables."""

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="Conversation",
            fields=[
                ("key", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("owner", models.CharField(max_length=255)),
                ("conversation_id", models.CharField(max_length=128)),
                ("title", models.CharField(max_length=100)),
                ("created_at", models.BigIntegerField()),
                ("updated_at", models.BigIntegerField()),
                ("version", models.BigIntegerField()),
                ("head_id", models.CharField(max_length=32)),
                ("run_id", models.CharField(max_length=32)),
                ("lease_expires_at", models.BigIntegerField()),
                ("max_history_tokens", models.BigIntegerField(null=True)),
            ],
            options={
                "indexes": [models.Index(fields=["owner", "updated_at", "key"], name="sse_chat_conversation_list")],
                "constraints": [
                    models.UniqueConstraint(fields=("owner", "conversation_id"), name="sse_chat_conversation_owner_id")
                ],
            },
        ),
        migrations.CreateModel(
            name="RunUsage",
            fields=[
                ("run_id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("owner", models.CharField(max_length=255)),
                ("ended_at", models.BigIntegerField()),
                ("prompt_tokens", models.BigIntegerField()),
                ("completion_tokens", models.BigIntegerField()),
                ("total_tokens", models.BigIntegerField()),
                ("cached_tokens", models.BigIntegerField(null=True)),
                ("reasoning_tokens", models.BigIntegerField(null=True)),
                ("cache_write_tokens", models.BigIntegerField(null=True)),
                ("cost", models.FloatField(null=True)),
                ("estimated", models.BooleanField()),
            ],
            options={
                "db_table": "sse_chat_usage",
                "indexes": [models.Index(fields=["owner", "ended_at"], name="sse_chat_usage_owner")],
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("parent_id", models.CharField(max_length=32)),
                ("role", models.CharField(max_length=16)),
                ("status", models.CharField(max_length=32)),
                ("data", models.TextField()),
                (
                    "conversation",
                    models.ForeignKey(
                        db_column="conversation_key",
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        to="sse_chat.conversation",
                    ),
                ),
            ],
            options={
                "indexes": [models.Index(fields=["conversation"], name="sse_chat_message_conversation")],
            },
        ),
    )
