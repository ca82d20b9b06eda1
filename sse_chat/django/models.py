"""The tables of `DjangoConversationStore`. Times are in microseconds since the Unix epoch."""

from django.db import models


class Conversation(models.Model):
    """The row of a `StoredConversation`, whose `id` is the column `conversation_id`."""

    key = models.CharField(primary_key=True, max_length=32)
    owner = models.CharField(max_length=255)
    conversation_id = models.CharField(max_length=128)
    title = models.CharField(max_length=100)
    created_at = models.BigIntegerField()
    updated_at = models.BigIntegerField()
    version = models.BigIntegerField()
    head_id = models.CharField(max_length=32)
    run_id = models.CharField(max_length=32)
    lease_expires_at = models.BigIntegerField()
    max_history_tokens = models.BigIntegerField(null=True)

    class Meta:
        constraints = (
            models.UniqueConstraint(fields=["owner", "conversation_id"], name="sse_chat_conversation_owner_id"),
        )
        indexes = (models.Index(fields=["owner", "updated_at", "key"], name="sse_chat_conversation_list"),)

    def __str__(self) -> str:
        return str(self.title or self.conversation_id)


class Message(models.Model):
    """The row of a `StoredMessage`."""

    id = models.CharField(primary_key=True, max_length=32)
    conversation = models.ForeignKey(Conversation, models.CASCADE, db_column="conversation_key", db_index=False)
    parent_id = models.CharField(max_length=32)
    role = models.CharField(max_length=16)
    status = models.CharField(max_length=32)
    data = models.TextField()

    class Meta:
        indexes = (models.Index(fields=["conversation"], name="sse_chat_message_conversation"),)

    def __str__(self) -> str:
        return str(self.id)


class RunUsage(models.Model):
    """The `Usage` of one run. It is retained when the run's conversation is deleted."""

    run_id = models.CharField(primary_key=True, max_length=32)
    owner = models.CharField(max_length=255)
    ended_at = models.BigIntegerField()
    prompt_tokens = models.BigIntegerField()
    completion_tokens = models.BigIntegerField()
    total_tokens = models.BigIntegerField()
    cached_tokens = models.BigIntegerField(null=True)
    reasoning_tokens = models.BigIntegerField(null=True)
    cache_write_tokens = models.BigIntegerField(null=True)
    cost = models.FloatField(null=True)
    estimated = models.BooleanField()

    class Meta:
        db_table = "sse_chat_usage"
        indexes = (models.Index(fields=["owner", "ended_at"], name="sse_chat_usage_owner"),)

    def __str__(self) -> str:
        return str(self.run_id)
