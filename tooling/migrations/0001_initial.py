import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import tooling.models.fields


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Person",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("password", models.CharField(max_length=128, verbose_name="password")),
                ("last_login", models.DateTimeField(blank=True, null=True, verbose_name="last login")),
                ("username", models.CharField(max_length=150, unique=True)),
                ("role", models.TextField()),
                ("groups", tooling.models.fields.JsonText(default=list)),
                ("is_active", models.BooleanField(default=True)),
                ("password_is_temporary", models.BooleanField(default=False)),
                ("sso_subject", models.TextField(null=True, unique=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Agent",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Catalog",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("packed", models.BinaryField()),
                ("listed", models.PositiveIntegerField()),
                ("hidden", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Check",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Flip",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField(db_index=True)),
                ("ok", models.BooleanField()),
                ("detail", models.TextField()),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Group",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Installation",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("generation", models.BigIntegerField(default=0)),
                ("data_key", models.BinaryField()),
                ("chain_head", models.TextField(default="")),
            ],
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("revision", models.PositiveIntegerField()),
                ("parent", models.TextField(null=True)),
                ("agent", models.TextField()),
                ("user", models.TextField(null=True)),
                ("via", models.TextField()),
                ("tool", models.TextField()),
                ("tool_key", models.TextField(default="")),
                ("manifest_id", models.TextField(default="")),
                ("effect", models.TextField(default="")),
                ("idempotency_key", models.TextField(null=True)),
                ("call_id", models.TextField(default="")),
                ("fingerprint", models.TextField()),
                ("traceparent", models.TextField(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("state", models.TextField()),
                ("step", models.PositiveIntegerField(default=0)),
                ("arguments", tooling.models.fields.JsonText()),
                ("version", models.PositiveIntegerField(default=1)),
                ("edited_fingerprint", models.TextField(default="")),
                ("rule", models.TextField(default="")),
                ("rule_version", models.PositiveIntegerField(default=0)),
                ("approval", tooling.models.fields.JsonText(null=True)),
                ("approver", models.TextField(null=True)),
                ("result", tooling.models.fields.JsonText(null=True)),
                ("result_digest", models.TextField(default="")),
                ("error_code", models.TextField(default="")),
                ("error_message", models.TextField(default="")),
                ("attempt", models.PositiveIntegerField(default=0)),
                ("in_doubt", models.BooleanField(default=False)),
                ("parked", models.BooleanField(default=False)),
                ("started_at", models.DateTimeField(null=True)),
                ("deadline_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("upstream_ms", models.FloatField(null=True)),
                ("owner", models.TextField(null=True)),
                ("due_at", models.DateTimeField(null=True)),
                ("caller", models.TextField(null=True)),
                ("resend_scope", models.TextField()),
            ],
        ),
        migrations.CreateModel(
            name="Letter",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("topic", models.TextField()),
                ("body", models.BinaryField()),
                ("expires", models.FloatField()),
            ],
        ),
        migrations.CreateModel(
            name="Manifest",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("tool_key", models.TextField(db_index=True)),
                ("definition", tooling.models.fields.JsonText()),
                ("effect", models.TextField()),
                ("deadline", models.FloatField()),
                ("binding", tooling.models.fields.JsonText()),
                ("fault", models.TextField(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="Notice",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Process",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("started_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("seen_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.CreateModel(
            name="RollupMark",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("through", models.BigIntegerField(default=0)),
                ("lookups", tooling.models.fields.JsonText(default=dict)),
                ("version", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Rule",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Seal",
            fields=[
                ("number", models.BigIntegerField(primary_key=True, serialize=False)),
                ("last", models.BigIntegerField(unique=True)),
                ("statement", tooling.models.fields.JsonText()),
                ("signature", models.TextField()),
                ("pruned", tooling.models.fields.JsonText(null=True)),
                ("pruned_signature", models.TextField(null=True)),
                ("leaves", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="Secret",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("value", models.BinaryField()),
                ("expires_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Session",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("kind", models.TextField()),
                ("agent", models.TextField()),
                ("token_digest", models.TextField(null=True, unique=True)),
                ("label", models.TextField(default="")),
                ("user", models.TextField(default="")),
                ("client", tooling.models.fields.JsonText(default=dict)),
                ("ancestors", tooling.models.fields.JsonText(default=list)),
                ("delegated", tooling.models.fields.JsonText(null=True)),
                ("activations", tooling.models.fields.JsonText(default=dict)),
                ("revision", models.PositiveIntegerField(default=1)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("seen_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("ended_at", models.DateTimeField(null=True)),
                (
                    "catalog",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.PROTECT, to="tooling.catalog"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ToolSetting",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Upstream",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("spec", tooling.models.fields.JsonText()),
                ("origin", models.TextField(default="")),
                ("version", models.PositiveIntegerField(default=1)),
                ("changed_by", models.TextField()),
                ("changed_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("offer", tooling.models.fields.JsonText(null=True)),
                ("listing_digest", models.TextField(default="")),
                ("synced_at", models.DateTimeField(null=True)),
                ("stderr", models.TextField(default="")),
            ],
            options={
                "ordering": ["name"],
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="Verdict",
            fields=[
                ("name", models.TextField(primary_key=True, serialize=False)),
                ("ok", models.BooleanField(null=True)),
                ("detail", models.TextField(default="")),
                ("flip", models.BigIntegerField(null=True)),
                ("since", models.DateTimeField(null=True)),
                ("last_error", models.TextField(default="")),
                ("failing_since", models.DateTimeField(null=True)),
                ("probed_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("prober", models.TextField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Connection",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("session_id", models.TextField()),
                ("upstream", models.TextField()),
                ("process", models.TextField()),
                ("connection", models.TextField(default="")),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("session_id", "upstream"), name="connection_once")],
            },
        ),
        migrations.CreateModel(
            name="Credential",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("kind", models.TextField()),
                ("agent", models.TextField(default="")),
                ("digest", models.TextField(unique=True)),
                ("hint", models.TextField()),
                ("label", models.TextField(default="")),
                ("created_by", models.TextField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("expires_at", models.DateTimeField(null=True)),
                ("last_used_at", models.DateTimeField(null=True)),
                ("revoked_at", models.DateTimeField(null=True)),
                (
                    "person",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tokens",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("kind", models.TextField()),
                ("actor", models.TextField(default="")),
                ("receipt_id", models.TextField(null=True)),
                ("session_id", models.TextField(null=True)),
                ("subject", models.TextField(default="")),
                ("data", tooling.models.fields.JsonText(default=dict)),
                ("notable", models.BooleanField(default=False)),
                ("stamp", models.TextField(db_default="")),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("receipt_id__isnull", False)),
                        fields=["receipt_id"],
                        name="event_by_receipt",
                    ),
                    models.Index(
                        condition=models.Q(("session_id__isnull", False)),
                        fields=["session_id"],
                        name="event_by_session",
                    ),
                    models.Index(condition=models.Q(("notable", True)), fields=["id"], name="event_notable"),
                    models.Index(
                        condition=models.Q(("notable", True)), fields=["subject", "id"], name="event_by_subject"
                    ),
                    models.Index(condition=models.Q(("notable", True)), fields=["at", "id"], name="event_by_time"),
                    models.Index(
                        condition=models.Q(("notable", True)), fields=["actor", "at", "id"], name="event_by_actor"
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="LargeResult",
            fields=[
                (
                    "receipt",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="tooling.receipt",
                    ),
                ),
                ("result", tooling.models.fields.JsonText()),
            ],
        ),
        migrations.CreateModel(
            name="NoticeCursor",
            fields=[
                (
                    "notice",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="tooling.notice",
                    ),
                ),
                ("floor", models.BigIntegerField()),
                ("seen", tooling.models.fields.JsonText(default=list)),
            ],
        ),
        migrations.CreateModel(
            name="Pause",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("kind", models.TextField()),
                ("target", models.TextField(default="")),
                ("by", models.TextField()),
                ("note", models.TextField(default="")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("kind", "target"), name="pause_once")],
            },
        ),
        migrations.CreateModel(
            name="RateUse",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                ("number", models.BigIntegerField()),
                ("at", models.FloatField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("key", "number"), name="rate_use_once")],
            },
        ),
        migrations.CreateModel(
            name="Rollup",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("step", models.IntegerField()),
                ("facet", models.TextField()),
                ("start", models.BigIntegerField()),
                ("name", models.TextField()),
                ("state", models.TextField()),
                ("error", models.TextField()),
                ("count", models.BigIntegerField()),
                ("timed", models.BigIntegerField()),
                ("ms", models.FloatField()),
                ("longest", models.FloatField()),
                ("earliest", models.TextField()),
                ("latest", models.TextField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(
                        fields=("step", "facet", "start", "name", "state", "error"), name="rollup_once"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="ToolState",
            fields=[
                (
                    "session",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="tooling.session",
                    ),
                ),
                ("values", models.BinaryField(null=True)),
                ("holder", models.TextField(null=True)),
            ],
        ),
        migrations.AddField(
            model_name="session",
            name="credential",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.PROTECT, to="tooling.credential"
            ),
        ),
        migrations.AddField(
            model_name="session",
            name="parent",
            field=models.ForeignKey(
                null=True, on_delete=django.db.models.deletion.CASCADE, related_name="children", to="tooling.session"
            ),
        ),
        migrations.CreateModel(
            name="Revision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.PositiveIntegerField()),
                ("cause", models.TextField()),
                ("author", models.TextField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("catalog", models.ForeignKey(on_delete=django.db.models.deletion.PROTECT, to="tooling.catalog")),
                (
                    "session",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="revisions",
                        to="tooling.session",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="receipt",
            name="session",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="receipts",
                to="tooling.session",
            ),
        ),
        migrations.CreateModel(
            name="Grant",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("tool", models.TextField()),
                ("manifest_id", models.TextField()),
                ("rule", models.TextField()),
                ("rule_version", models.PositiveIntegerField()),
                ("by", models.TextField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                ("revoked_at", models.DateTimeField(null=True)),
                (
                    "session",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="grants", to="tooling.session"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="DynamicChange",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("scope", models.TextField()),
                ("name", models.TextField()),
                ("action", models.TextField()),
                ("version", models.PositiveIntegerField()),
                ("origin", models.TextField()),
                ("earlier", models.BigIntegerField(null=True)),
                ("by", models.TextField()),
                ("receipt_id", models.TextField(default="")),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "manifest",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.PROTECT, to="tooling.manifest"
                    ),
                ),
                (
                    "owner",
                    models.ForeignKey(null=True, on_delete=django.db.models.deletion.CASCADE, to="tooling.session"),
                ),
            ],
        ),
        migrations.CreateModel(
            name="SpentKey",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                (
                    "session",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="tooling.session"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("metric", models.TextField()),
                ("labels", models.TextField()),
                ("part", models.SmallIntegerField()),
                ("value", models.FloatField()),
                ("at", models.FloatField()),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("metric", "labels", "part"), name="tally_once")],
            },
        ),
        migrations.CreateModel(
            name="Tool",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("upstream", models.TextField(db_index=True)),
                ("name", models.TextField(db_index=True)),
                ("full_name", models.TextField()),
                ("accepted", tooling.models.fields.JsonText(null=True)),
                ("quarantined", tooling.models.fields.JsonText(null=True)),
                ("offered", models.BooleanField(default=True)),
                ("check_name", models.TextField(default="")),
                ("scope", models.TextField(default="")),
                ("expires_at", models.DateTimeField(null=True)),
                (
                    "manifest",
                    models.ForeignKey(
                        db_index=False, null=True, on_delete=django.db.models.deletion.PROTECT, to="tooling.manifest"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Payload",
            fields=[
                (
                    "receipt",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        serialize=False,
                        to="tooling.receipt",
                    ),
                ),
                ("arguments", models.BinaryField(null=True)),
                ("handle", models.BinaryField(null=True)),
                ("result", models.BinaryField(null=True)),
                ("expires_at", models.DateTimeField(null=True)),
            ],
            options={
                "indexes": [
                    models.Index(
                        condition=models.Q(("expires_at__isnull", False)), fields=["expires_at"], name="payload_expiry"
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.TextField(primary_key=True, serialize=False)),
                ("message", tooling.models.fields.JsonText()),
                ("state", models.TextField(default="pending")),
                ("attempts", models.PositiveIntegerField(default=0)),
                ("detail", models.TextField(default="")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now, null=True)),
                (
                    "notice",
                    models.ForeignKey(db_index=False, on_delete=django.db.models.deletion.CASCADE, to="tooling.notice"),
                ),
            ],
            options={
                "indexes": [
                    models.Index(fields=["notice", "id"], name="delivery_by_notice"),
                    models.Index(
                        condition=models.Q(("due_at__isnull", False)), fields=["notice", "due_at"], name="delivery_due"
                    ),
                ],
            },
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["agent", "id"], name="session_by_agent"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(fields=["user", "id"], name="session_by_user"),
        ),
        migrations.AddIndex(
            model_name="session",
            index=models.Index(condition=models.Q(("ended_at", None)), fields=["kind", "seen_at"], name="session_open"),
        ),
        migrations.AddConstraint(
            model_name="session",
            constraint=models.UniqueConstraint(
                condition=models.Q(("ended_at", None), ("kind", "standing")),
                fields=("credential", "label", "user"),
                name="one_standing_session",
            ),
        ),
        migrations.AddConstraint(
            model_name="revision",
            constraint=models.UniqueConstraint(fields=("session", "number"), name="revision_once"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(fields=["session", "id"], name="receipt_by_session"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(fields=["state", "id"], name="receipt_by_state"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(fields=["agent", "id"], name="receipt_by_agent"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(fields=["tool", "id"], name="receipt_by_tool"),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(
                condition=models.Q(("user__isnull", False)), fields=["user", "id"], name="receipt_by_user"
            ),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(
                condition=models.Q(("approver__isnull", False)), fields=["approver", "id"], name="receipt_by_approver"
            ),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(
                condition=models.Q(("parent__isnull", False)), fields=["parent", "id"], name="receipt_by_parent"
            ),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(
                condition=models.Q(("caller__isnull", False)),
                fields=["fingerprint", "caller"],
                name="receipt_resendable",
            ),
        ),
        migrations.AddIndex(
            model_name="receipt",
            index=models.Index(
                condition=models.Q(("state", "unknown")), fields=["state", "agent"], name="receipt_unknown"
            ),
        ),
        migrations.AddConstraint(
            model_name="receipt",
            constraint=models.UniqueConstraint(
                condition=models.Q(("idempotency_key__isnull", False)),
                fields=("session", "idempotency_key"),
                name="key_once",
            ),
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
                        ),
                    )
                ),
                name="known_state",
            ),
        ),
        migrations.AddIndex(
            model_name="dynamicchange",
            index=models.Index(fields=["scope", "name", "id"], name="dynamic_history"),
        ),
        migrations.AddConstraint(
            model_name="spentkey",
            constraint=models.UniqueConstraint(fields=("session", "key"), name="spent_key_once"),
        ),
    ]
