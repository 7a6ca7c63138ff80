/* The tunnels that mlx5's parser sees into without being told of a port: VXLAN (RFC 7348) and GRE (RFC 2890). */
#include "model.h"

enum { VXLAN_PORT = 4789, HAS_VNI = 0x08, HAS_CHECKSUM = 0x80, HAS_KEY = 0x20, HAS_SEQUENCE = 0x10, BRIDGED = 0x6558 };

/* The result lasts until the next call. */
struct tunnel tunnel_of(const uint8_t *frame, unsigned len, const struct headers *at)
{
	static uint8_t carried[MAX_FRAME];
	struct tunnel tunnel = { .frame = memset(carried, 0, 14) };
	const uint8_t *l4 = frame + at->l4;
	unsigned start, type = BRIDGED, end = at->end < len ? at->end : len;

	if (!at->l4 || at->fragment)
		return tunnel;
	if (at->protocol == 17 && be16_at(l4 + 2) == VXLAN_PORT && at->l4 + 16 <= end && l4[8] & HAS_VNI) {
		memcpy(tunnel.vni + 1, l4 + 12, 3);
		start = at->l4 + 16;
	} else if (at->protocol == 47 && !(l4[1] & 7)) {
		unsigned key = at->l4 + (l4[0] & HAS_CHECKSUM ? 8 : 4);

		start = key + (l4[0] & HAS_KEY ? 4 : 0) + (l4[0] & HAS_SEQUENCE ? 4 : 0);
		if (start > end)
			return tunnel;
		type = be16_at(l4 + 2);
		memcpy(tunnel.gre, l4, 4);
		memcpy(tunnel.gre + 4, frame + key, l4[0] & HAS_KEY ? 4 : 0);
	} else {
		return tunnel;
	}
	tunnel.is_bridged = type == BRIDGED;
	tunnel.len = end - start + (tunnel.is_bridged ? 0 : 14);
	put_be16(carried + 12, type);
	memcpy(carried + (tunnel.is_bridged ? 0 : 14), frame + start, end - start);
	tunnel.at = parse(carried, tunnel.len);
	return tunnel;
}
