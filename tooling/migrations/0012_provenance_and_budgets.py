import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models

import tooling.models.fields


class Migration(migrations.Migration):
    dependencies = [
        ("tooling", "0011_hooks"),
    ]

    operations = [
        migrations.CreateModel(
            name="BudgetTotal",
            fields=[
                ("key", models.TextField(primary_key=True, serialize=False)),
                ("spent", models.TextField()),
                ("at", models.FloatField()),
            ],
        ),
        migrations.AddField(
            model_name="prunedconversation",
            name="labels",
            field=tooling.models.fields.JsonText(default=dict),
        ),
        migrations.AddField(
            model_name="receipt",
            name="masked",
            field=tooling.models.fields.JsonText(null=True),
        ),
        migrations.AddField(
            model_name="receipt",
            name="provenance",
            field=tooling.models.fields.JsonText(null=True),
        ),
        migrations.CreateModel(
            name="BudgetUse",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.TextField()),
                ("receipt_id", models.TextField()),
                ("amount", models.BigIntegerField()),
                ("at", models.FloatField()),
            ],
            options={
                "indexes": [
                    models.Index(fields=["key", "at"], name="budget_use_by_time"),
                    models.Index(fields=["receipt_id"], name="budget_use_by_receipt"),
                ],
            },
        ),
        migrations.CreateModel(
            name="SessionLabel",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("session_id", models.TextField()),
                ("receipt_id", models.TextField(null=True)),
                ("origin", models.TextField()),
                ("at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "root",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="labels",
                        to="tooling.session",
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("root", "name"), name="session_label_once")],
            },
        ),
        migrations.CreateModel(
            name="ValueSource",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.TextField()),
                ("tool_key", models.TextField(default="")),
                ("trust_version", models.TextField(default="")),
                ("size", models.PositiveIntegerField()),
                ("at", models.DateTimeField(db_index=True, default=django.utils.timezone.now)),
                ("hashes", models.BinaryField()),
                (
                    "session",
                    models.ForeignKey(
                        db_index=False, on_delete=django.db.models.deletion.CASCADE, to="tooling.session"
                    ),
                ),
            ],
            options={
                "constraints": [models.UniqueConstraint(fields=("session", "name"), name="value_source_once")],
            },
        ),
    ]
