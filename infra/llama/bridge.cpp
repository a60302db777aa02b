// The few calls that edgeproof makes to llama.cpp, as C functions. Its template engine has none.

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "chat.h"
#include "llama-cpp.h"
#include "log.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Model {
    llama_model_ptr model;
    llama_context_ptr context;
    common_chat_templates_ptr templates;
    const llama_vocab * vocab;
};

static thread_local std::string error, text;

// No exception may cross into Python. A failure gives zero, and leaves its cause in `error`.
template <typename Body> static auto guarded(Body body) -> decltype(body()) {
    error.clear();
    try {
        return body();
    } catch (const std::exception & cause) {
        if (error.empty()) error = cause.what();
        return {};
    }
}

static void require(bool holds, const char * fault) {
    if (!holds) throw std::runtime_error(fault);
}

static void keep_errors(ggml_log_level level, const char * line, void *) {
    if (level == GGML_LOG_LEVEL_ERROR && error.empty()) error = line;
}

static const char * returned(std::string value) {
    return (text = std::move(value)).c_str();
}

EXPORT const char * last_error() {
    return error.c_str();
}

// With a context of 0, only the vocabulary is read. A `splitter` replaces the file's pre-tokenizer.
// All other settings are the library's defaults.
EXPORT Model * open_model(const char * path, int context, int threads, const char * splitter) {
    return guarded([&] {
        llama_log_set(keep_errors, nullptr);
        common_log_set_verbosity_thold(-1);
        llama_backend_init();
        auto opened = std::make_unique<Model>();
        auto loading = llama_model_default_params();
        loading.vocab_only = context == 0;
        llama_model_kv_override changes[2] = {{LLAMA_KV_OVERRIDE_TYPE_STR, "tokenizer.ggml.pre", {}}};
        if (splitter) {
            std::strncpy(changes[0].val_str, splitter, sizeof(changes[0].val_str) - 1);
            loading.kv_overrides = changes;
        }
        opened->model.reset(llama_model_load_from_file(path, loading));
        require(!!opened->model, "it is not a model");
        opened->vocab = llama_model_get_vocab(opened->model.get());
        require(llama_vocab_type(opened->vocab) != LLAMA_VOCAB_TYPE_NONE, "it has no tokenizer");
        if (context) {
            auto running = llama_context_default_params();
            running.n_ctx = context;
            running.n_threads = running.n_threads_batch = threads;
            opened->context.reset(llama_init_from_model(opened->model.get(), running));
            require(!!opened->context, "its context cannot be made");
            require(llama_get_memory(opened->context.get()), "it is not a decoder with a cache");
        }
        return opened.release();
    });
}

EXPORT void close_model(Model * self) {
    delete self;
}

EXPORT int vocabulary_size(Model * self) {
    return llama_vocab_n_tokens(self->vocab);
}

EXPORT const char * token_text(Model * self, int token) {
    return llama_vocab_get_text(self->vocab, token);
}

EXPORT int token_attributes(Model * self, int token) {
    return llama_vocab_get_attr(self->vocab, token);
}

EXPORT bool is_stop(Model * self, int token) {
    return llama_vocab_is_eog(self->vocab, token);
}

EXPORT const char * metadata(Model * self, const char * key) {
    const int size = llama_model_meta_val_str(self->model.get(), key, nullptr, 0);
    if (size < 0) return nullptr;
    text.assign(size + 1, 0);
    llama_model_meta_val_str(self->model.get(), key, text.data(), text.size());
    return text.c_str();
}

// Writes the count, then the ids.
EXPORT bool tokenize(Model * self, const char * input, int size, bool framed, int * ids, int room) {
    return guarded([&] {
        ids[0] = llama_tokenize(self->vocab, input, size, ids + 1, room - 1, framed, true);
        require(ids[0] >= 0, "the text has more tokens than bytes");
        return true;
    });
}

// A request of the chat completions API, as llama-server renders it.
EXPORT const char * render_chat(Model * self, const char * request, bool answer, bool thinking) {
    return guarded([&] {
        if (!self->templates) self->templates = common_chat_templates_init(self->model.get(), "");
        const auto body = common_json::parse(request);
        common_chat_templates_inputs inputs;
        inputs.messages = common_chat_msgs_parse_oaicompat(body.at("messages"));
        inputs.tools = common_chat_tools_parse_oaicompat(body.at("tools"));
        inputs.add_generation_prompt = answer;
        inputs.enable_thinking = thinking;
        return returned(common_chat_templates_apply(self->templates.get(), inputs).prompt.str());
    });
}

// Writes the logits of the last `keep` tokens.
EXPORT bool feed(Model * self, const int * tokens, int count, int position, int keep, float * logits) {
    return guarded([&] {
        auto * context = self->context.get();
        const int step = llama_n_batch(context), width = vocabulary_size(self);
        const std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch(
            llama_batch_ext_init(context), llama_batch_ext_free);
        for (int start = 0; start < count; start += step) {
            const int end = std::min(count, start + step);
            llama_batch_ext_clear(batch.get());
            for (int at = start; at < end; at++) {
                const llama_pos place = position + at;
                const int index = llama_batch_ext_add_token(batch.get(), 0, tokens[at]);
                require(index >= 0, "a token is not in its vocabulary");
                llama_batch_ext_set_pos(batch.get(), index, &place);
                llama_batch_ext_set_output_logits(batch.get(), index, at >= count - keep);
            }
            require(!llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch.get()), "decoding failed");
            for (int at = std::max(start, count - keep); at < end; at++, logits += width) {
                const float * row = llama_get_logits_ith(context, at - start);
                require(row, "it gives no logits");
                std::memcpy(logits, row, width * sizeof(float));
            }
        }
        return true;
    });
}

// False where the cache cannot go back that far, as a recurrent state cannot.
EXPORT bool forget_from(Model * self, int position) {
    return llama_memory_seq_rm(llama_get_memory(self->context.get()), 0, position, -1);
}

EXPORT bool has_state(Model * self) {
    return llama_model_is_recurrent(self->model.get()) || llama_model_is_hybrid(self->model.get());
}

// What llama-server keeps as a checkpoint. With no room given, its size.
EXPORT size_t save_state(Model * self, uint8_t * state, size_t room) {
    const auto part = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    if (!room) return llama_state_seq_get_size_ext(self->context.get(), 0, part);
    return llama_state_seq_get_data_ext(self->context.get(), state, room, 0, part);
}

EXPORT size_t restore_state(Model * self, const uint8_t * state, size_t size) {
    const auto part = LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY;
    return llama_state_seq_set_data_ext(self->context.get(), state, size, 0, part);
}
