// The SHA-256 of each 64 KiB of some bytes, by Intel's multi-buffer library. ipsec_mb.py builds and times it.

#include <intel-ipsec-mb.h>

enum { LEAF = 65536 };

// On AMD the library chooses AVX2. Its code for SSE uses the SHA extensions, which are faster there.
IMB_MGR *manager(int is_sse) {
    IMB_MGR *made = alloc_mb_mgr(0);
    if (is_sse) init_mb_mgr_sse(made);
    else init_mb_mgr_auto(made, NULL);
    return made;
}

void hash_leaves(IMB_MGR *jobs, const uint8_t *data, size_t count, uint8_t *digests) {
    for (size_t leaf = 0; leaf < count; leaf++) {
        IMB_JOB *job = IMB_GET_NEXT_JOB(jobs);
        *job = (IMB_JOB){
            .cipher_mode = IMB_CIPHER_NULL,
            .cipher_direction = IMB_DIR_ENCRYPT,
            .chain_order = IMB_ORDER_HASH_CIPHER,
            .hash_alg = IMB_AUTH_SHA_256,
            .src = data + leaf * LEAF,
            .msg_len_to_hash_in_bytes = LEAF,
            .auth_tag_output = digests + 32 * leaf,
            .auth_tag_output_len_in_bytes = 32,
        };
        IMB_SUBMIT_JOB_NOCHECK(jobs);
    }
    while (IMB_FLUSH_JOB(jobs)) {}
}
