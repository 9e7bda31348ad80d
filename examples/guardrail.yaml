# Run it from the repository's root: serve run examples/guardrail.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: baton
    import_path: serve_app:build_app
    args:
      models:
        - source: HuggingFaceTB/SmolLM2-135M-Instruct
      hooks:
        before_model:
          import_path: examples.guardrail:Classifier
          args: {model: distilbert/distilbert-base-uncased-finetuned-sst-2-english, label: NEGATIVE, threshold: 0.999}
        after_model:
          import_path: examples.guardrail:approve_calls
          args: {forbidden: [delete_files]}
