import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("tooling", "0010_personal_connections"),
    ]

    operations = [
        migrations.CreateModel(
            name="AnnouncedCall",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("fingerprint", models.TextField(db_index=True)),
                ("call_id", models.TextField(default="")),
                ("taken_by", models.TextField(default="")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Conversation",
            fields=[
                (
                    "session",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="conversation",
                        serialize=False,
                        to="tooling.session",
                    ),
                ),
                ("key", models.TextField(null=True, unique=True)),
                ("client", models.TextField()),
                ("client_id", models.TextField()),
                ("project", models.TextField()),
                ("listing_session_id", models.TextField(db_index=True, null=True)),
                ("listing_catalog_id", models.TextField(default="")),
            ],
        ),
        migrations.CreateModel(
            name="PrunedConversation",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("project", models.TextField()),
                ("end_cause", models.TextField()),
            ],
        ),
        migrations.RemoveConstraint(
            model_name="receipt",
            name="known_state",
        ),
        migrations.AddConstraint(
            model_name="receipt",
            constraint=models.CheckConstraint(
                condition=models.Q(
                    (
                        "state__in",
                        (
                            "held",
                            "queued",
                            "running",
                            "succeeded",
                            "failed",
                            "unknown",
                            "refused",
                            "denied",
                            "expired",
                            "cancelled",
                            "unreported",
                        ),
                    )
                ),
                name="known_state",
            ),
        ),
        migrations.AddField(
            model_name="announcedcall",
            name="conversation",
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, to="tooling.conversation"),
        ),
    ]
