# What Baton does with each field and type in the requests of OpenAI's and Anthropic's SDKs and of vLLM.
# An object is named by its `type`, or else by the field that holds it. `anywhere` applies to every object of an API.
#
#   honoured   It has its effect. The objects inside it have entries of their own.
#   whole      It has its effect, and is read as one value.
#   refused    It gets a 400, unless its value asks for nothing.
#   ignored    It cannot change the reply: a hint about price, speed or caching, or a record of an earlier reply.
#
# `types` lists those that have no entry, because their fields are not read one by one:
#
#   as_text    The model reads it as JSON text.
#   media      An image or a PDF is shown to a model that can read it, as `tests/vision` checks. All else becomes a notice.
#   left_out   A hosted tool that Baton lacks, or a block that has no text. A forced one is said to be unavailable.
#   plain      It has no field but its type.

chat:
  anywhere: {ignored: prompt_cache_breakpoint}
  request:
    honoured: >-
      add_generation_prompt add_special_tokens allowed_token_ids cache_salt chat_template_kwargs continue_final_message
      documents echo frequency_penalty function_call functions ignore_eos include_reasoning include_stop_str_in_output
      logit_bias logprobs max_completion_tokens max_tokens messages min_p min_tokens model n parallel_tool_calls
      presence_penalty priority prompt_cache_key reasoning_effort repetition_penalty request_id response_format
      return_token_ids return_tokens_as_token_ids seed session_id skip_special_tokens stop stop_token_ids stream
      stream_options structured_outputs temperature thinking_token_budget tool_choice tools top_k top_logprobs top_p
      truncate_prompt_tokens truncation_side metadata store bad_words prompt_logprobs
    refused: >-
      audio chat_template ec_transfer_params kv_transfer_params length_penalty logprob_token_ids mm_payload
      modalities moderation repetition_detection return_mm_kwargs return_prompt_text
      return_token_offsets return_weight_versions routed_experts_prompt_start use_beam_search vllm_xargs watermarking
      web_search_options
    ignored: >-
      media_io_kwargs mm_processor_kwargs prediction prompt_cache_options prompt_cache_retention
      safety_identifier service_tier spaces_between_special_tokens stream_interval user verbosity
  types: {media: file image_url input_audio, plain: json_object}
  messages: {honoured: content function_call name refusal role tool_call_id tool_calls, refused: audio}
  text: {honoured: text}
  refusal: {honoured: refusal}
  function: {honoured: arguments description function id name parameters strict}
  functions: {honoured: description name parameters}
  function_call: {honoured: arguments name}
  custom: {honoured: custom description format id input name}
  grammar: {honoured: definition grammar syntax}
  allowed_tools: {honoured: allowed_tools mode tools}
  json_schema: {honoured: json_schema name schema, ignored: description strict}
  stream_options: {honoured: include_usage, ignored: include_obfuscation}

completions:
  request:
    honoured: >-
      add_special_tokens allowed_token_ids cache_salt echo frequency_penalty ignore_eos include_stop_str_in_output
      logit_bias logprobs max_tokens min_p min_tokens model n presence_penalty priority prompt repetition_penalty
      request_id response_format return_token_ids return_tokens_as_token_ids seed session_id skip_special_tokens stop
      stop_token_ids stream stream_options structured_outputs temperature top_k top_p truncate_prompt_tokens
      truncation_side
      bad_words prompt_logprobs
    refused: >-
      best_of ec_transfer_params kv_transfer_params length_penalty logprob_token_ids mm_payload prompt_embeds
      repetition_detection return_mm_kwargs return_token_offsets return_weight_versions
      routed_experts_prompt_start suffix thinking_token_budget use_beam_search vllm_xargs watermarking
    ignored: spaces_between_special_tokens stream_interval user
  stream_options: {honoured: include_usage, ignored: include_obfuscation}

responses:
  anywhere: {whole: call_id id status, ignored: allowed_callers async caller prompt_cache_breakpoint}
  request:
    honoured: >-
      background cache_salt chat_template_kwargs context_management conversation frequency_penalty ignore_eos include
      include_stop_str_in_output input instructions logit_bias max_output_tokens max_tool_calls metadata min_p model
      parallel_tool_calls presence_penalty previous_response_id priority prompt_cache_key prompt_cache_options reasoning
      repetition_penalty safety_identifier seed session_id skip_special_tokens stop stop_token_ids store stream
      structured_outputs temperature text thinking_token_budget tool_choice tools top_k top_logprobs top_p truncation user
    refused: >-
      ec_transfer_params enable_response_messages include_reasoning kv_transfer_params mm_payload moderation
      previous_input_messages prompt return_mm_kwargs vllm_xargs watermarking
    ignored: >-
      access_programs background_options image media_io_kwargs mm_processor_kwargs prompt_cache_retention request_id
      service_tier spaces_between_special_tokens storage_routing stream_options
  types:
    as_text: >-
      clock_call clock_call_output computer_call computer_call_output current_time_reminder file_search_call
      image_generation_call program program_output reasoning_deadline video_metadata_call video_metadata_call_output
      video_read_call video_read_call_output
    media: input_audio input_file input_image input_video_reference
    left_out: >-
      clock computer computer_use computer_use_preview container_auto container_reference file_search image_generation
      programmatic_tool_calling video_read
    plain: compaction_trigger item_reference json_object local_shell apply_patch
  context_management: {honoured: compact_threshold}
  conversation: {}
  prompt_cache_options: {honoured: prewarm, ignored: comparison_response_id mode ttl}
  reasoning:
    honoured: content context effort encrypted_content generate_summary summary
    refused: experimental
    ignored: mode
  text: {honoured: format, ignored: verbosity}
  json_schema: {honoured: name schema, ignored: description strict}
  message: {honoured: content role, ignored: phase}
  input_text: {honoured: text}
  output_text: {honoured: text, ignored: annotations logprobs}
  refusal: {honoured: refusal}
  summary_text: {honoured: text}
  reasoning_text: {honoured: text}
  function_call: {honoured: arguments name namespace}
  function_call_output: {honoured: name namespace output}
  custom_tool_call: {honoured: input name namespace}
  custom_tool_call_output: {honoured: output}
  apply_patch_call: {whole: operation}
  apply_patch_call_output: {whole: output}
  shell_call: {whole: action, ignored: environment}
  shell_call_output: {whole: output, ignored: max_output_length}
  local_shell_call: {whole: action}
  local_shell_call_output: {whole: output}
  tool_search_call: {whole: arguments, ignored: execution}
  tool_search_output: {honoured: tools, ignored: execution}
  additional_tools: {honoured: tools, ignored: role}
  configuration_update: {honoured: reasoning text tools}
  tools: {honoured: add remove replace}
  add: {honoured: definition reference}
  replace: {honoured: definition reference}
  compaction: {honoured: encrypted_content}
  web_search_call: {whole: action results}
  code_interpreter_call: {whole: code outputs, ignored: container_id}
  mcp_list_tools: {whole: error server_label tools}
  mcp_call: {whole: approval_request_id arguments error name output server_label}
  mcp_approval_request: {honoured: arguments name server_label}
  mcp_approval_response: {honoured: approval_request_id approve reason}
  function: {honoured: defer_loading description name namespace parameters strict, ignored: output_schema}
  custom: {honoured: defer_loading description format name namespace}
  grammar: {honoured: definition syntax}
  namespace: {honoured: description name tools}
  shell: {honoured: environment}
  local: {whole: skills}
  tool_search: {honoured: description execution parameters}
  allowed_tools: {honoured: mode tools}
  mcp:
    whole: allowed_tools authorization headers name require_approval server_description server_label server_url
    refused: connector_id tunnel_id
    ignored: defer_loading
  code_interpreter: {whole: container}
  web_search: &search
    whole: external_web_access filters
    ignored: image_settings search_content_types search_context_size user_location
  web_search_2025_08_26: *search
  web_search_preview: *search
  web_search_preview_2025_03_11: *search

messages:
  anywhere: {ignored: allowed_callers cache_control caller citations toolset_name}
  request:
    honoured: >-
      cache_salt chat_template_kwargs compaction context_management max_tokens messages min_tokens model output_config
      stop_sequences stream system temperature thinking tool_choice tools top_k top_p
    refused: >-
      container ec_transfer_params kv_transfer_params mcp_servers mm_payload resumption return_mm_kwargs thread
      vllm_xargs watermarking
    ignored: >-
      betas billing_policy diagnostics fallback_credit_token fallbacks inference_geo metadata server_timeout_minutes
      service_tier speed user_profile_id workspace_id
  types:
    as_text: >-
      advisor_tool_result bash_code_execution_tool_result browser_state code_execution_tool_result container_upload
      mcp_tool_result mcp_tool_use server_tool_use text_editor_code_execution_tool_result tool_search_tool_result
      web_fetch_tool_result web_search_tool_result
    media: image
    left_out: >-
      advisor_20260301 browser_toolset_20260801 code_execution_20250522 code_execution_20250825 code_execution_20260120
      code_execution_20260521 computer_20241022 computer_20250124 computer_20251124 computer_toolset_20260801 fallback
      mcp_tool_listing mcp_toolset redacted_thinking tool_search_tool_bm25 tool_search_tool_bm25_20251119
      tool_search_tool_regex tool_search_tool_regex_20251119 web_fetch_20250910 web_fetch_20260209 web_fetch_20260309
      web_fetch_20260318 web_search_20250305 web_search_20260209 web_search_20260318
    refused: mcp_tool_reference mcp_toolset_reference
    plain: all between_tools disabled none
  messages: {honoured: clear_at content output_config role}
  output_config: {honoured: effort format, ignored: task_budget}
  json_schema: {honoured: schema}
  text: {honoured: text}
  document: {whole: context source title}
  search_result: {honoured: content source title}
  thinking: {honoured: signature thinking}
  tool_use: {honoured: id input name}
  tool_result: {honoured: content is_error status tool_use_id}
  tool_reference: {honoured: name tool_name}
  tool_addition: {honoured: tool}
  tool_removal: {honoured: tool}
  tool_definition: {honoured: definition}
  compaction: {honoured: content tool_changes, ignored: encrypted_content signature}
  summarize: {honoured: instructions}
  context_management: {honoured: edits}
  clear_tool_uses_20250919: {honoured: clear_at_least clear_tool_inputs exclude_tools keep trigger}
  clear_thinking_20251015: {honoured: keep}
  compact_20260112: {honoured: instructions pause_after_compaction trigger}
  input_tokens: {honoured: value}
  tool_uses: {honoured: value}
  thinking_turns: {honoured: value}
  enabled: &thinking {honoured: budget_tokens display, ignored: block_binding}
  adaptive: *thinking
  auto: &choice {honoured: disable_parallel_tool_use name}
  any: *choice
  tool: *choice
  custom:
    honoured: defer_loading description input_examples name strict
    whole: input_schema
    ignored: eager_input_streaming
  bash_20241022: &run_by_client {honoured: defer_loading input_examples name strict, ignored: max_characters}
  bash_20250124: *run_by_client
  memory_20250818: *run_by_client
  text_editor_20241022: *run_by_client
  text_editor_20250124: *run_by_client
  text_editor_20250429: *run_by_client
  text_editor_20250728: *run_by_client
  wait_20261101: {honoured: max_wait_seconds name}
