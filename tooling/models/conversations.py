"""Coding agents' conversations, and the MCP calls that their hooks have announced."""

from django.db import models
from django.utils import timezone

from tooling.models.fields import JsonText
from tooling.models.sessions import Session


class Conversation(models.Model):
    """The application's conversation behind a session that a hook opened."""

    session = models.OneToOneField(Session, models.CASCADE, primary_key=True, related_name="conversation")
    # A digest of whose it is and of the application's id. Null once a newer session has taken the conversation over.
    key = models.TextField(null=True, unique=True)
    client = models.TextField()  # a hooks Client
    client_id = models.TextField()  # the application's id for it
    project = models.TextField()  # the folder in which it began
    # The MCP session from which the application has its tool list, and that session's catalog when last taken over.
    listing_session_id = models.TextField(null=True, db_index=True)
    listing_catalog_id = models.TextField(default="")


class AnnouncedCall(models.Model):
    """A call to one of the gateway's MCP tools that a conversation's hook has said is coming."""

    conversation = models.ForeignKey(Conversation, models.CASCADE)
    fingerprint = models.TextField(db_index=True)  # of whose it is, the tool and the arguments
    call_id = models.TextField(default="")  # the application's own, if it gives one
    taken_by = models.TextField(default="")  # the MCP session that made the call
    at = models.DateTimeField(default=timezone.now)


class PrunedConversation(models.Model):
    """A conversation's project, labels and end, kept in case it goes on after its session was pruned."""

    key = models.TextField(primary_key=True)
    project = models.TextField()
    end_cause = models.TextField()  # of its session
    labels = JsonText(default=dict)  # by label, the tool or upstream that brought it
