/* DPDK's side of the `reassembly` benchmark; pmd/benches/reassembly.rs is ours, and says what both print.
 * rte_ip_frag leaves IPv4's header checksum to its caller, so this checks it and fills it in, as our side does.
 * Usage: reassembly EAL_OPTIONS -- VERSION TURNS */
#include <inttypes.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rte_cycles.h>
#include <rte_eal.h>
#include <rte_ether.h>
#include <rte_ip.h>
#include <rte_ip_frag.h>
#include <rte_mbuf.h>

enum { BURST = 32, PARTS = 4, PART = 1448, BATCH = 512, BATCHES = 20000, LINK = sizeof(struct rte_ether_hdr) };

static void make(struct rte_mbuf *packet, int version, uint16_t id, int part)
{
	uint8_t *frame = (uint8_t *)rte_pktmbuf_append(packet, LINK + (version == 4 ? 20 : 48) + PART);
	struct rte_ether_hdr *link = (void *)frame;
	int has_more = part < PARTS - 1;

	memset(frame, 0, 80);
	link->ether_type = htons(version == 4 ? RTE_ETHER_TYPE_IPV4 : RTE_ETHER_TYPE_IPV6);
	if (version == 4) {
		struct rte_ipv4_hdr *ip = (void *)(frame + LINK);

		ip->version_ihl = 0x45;
		ip->total_length = htons(20 + PART);
		ip->packet_id = htons(id);
		ip->fragment_offset = htons(part * PART / 8 | (has_more ? RTE_IPV4_HDR_MF_FLAG : 0));
		ip->next_proto_id = IPPROTO_UDP;
		ip->src_addr = ip->dst_addr = htonl(0x0a000001);
		ip->hdr_checksum = rte_ipv4_cksum(ip);
	} else {
		struct rte_ipv6_hdr *ip = (void *)(frame + LINK);
		struct rte_ipv6_fragment_ext *fragment = (void *)(ip + 1);

		ip->vtc_flow = htonl(6u << 28);
		ip->payload_len = htons(8 + PART);
		ip->proto = IPPROTO_FRAGMENT;
		frame[LINK + 8] = frame[LINK + 24] = 0xfd;
		fragment->next_header = IPPROTO_UDP;
		fragment->frag_data = htons(part * PART | has_more);
		fragment->id = htonl(id);
	}
}

static struct rte_mbuf *take(struct rte_ip_frag_tbl *table, struct rte_ip_frag_death_row *dead, struct rte_mbuf *packet, uint64_t now)
{
	struct rte_ether_hdr *link = rte_pktmbuf_mtod(packet, struct rte_ether_hdr *);

	packet->l2_len = LINK;
	if (link->ether_type == htons(RTE_ETHER_TYPE_IPV4)) {
		struct rte_ipv4_hdr *ip = (void *)(link + 1);

		if (!rte_ipv4_frag_pkt_is_fragmented(ip) || rte_ipv4_cksum(ip) != 0)
			rte_exit(1, "that is no sound fragment\n");
		packet->l3_len = rte_ipv4_hdr_len(ip);
		packet = rte_ipv4_frag_reassemble_packet(table, dead, packet, now, ip);
		if (packet != NULL) {
			ip = rte_pktmbuf_mtod_offset(packet, struct rte_ipv4_hdr *, LINK);
			ip->hdr_checksum = rte_ipv4_cksum(ip);
		}
		return packet;
	}
	struct rte_ipv6_hdr *ip = (void *)(link + 1);

	packet->l3_len = sizeof(*ip) + sizeof(struct rte_ipv6_fragment_ext);
	return rte_ipv6_frag_reassemble_packet(table, dead, packet, now, ip, rte_ipv6_frag_get_ipv6_fragment_header(ip));
}

int main(int argc, char **argv)
{
	static struct rte_mbuf *packets[BATCH];
	static struct rte_ip_frag_death_row dead;
	int taken = rte_eal_init(argc, argv);

	if (taken < 0 || argc != taken + 3)
		rte_exit(2, "usage: reassembly EAL_OPTIONS -- VERSION TURNS\n");
	int version = atoi(argv[taken + 1]), turns = atoi(argv[taken + 2]);
	struct rte_mempool *pool = rte_pktmbuf_pool_create("pool", 4095, 256, 0, RTE_MBUF_DEFAULT_BUF_SIZE, rte_socket_id());
	/* Four entries to a bucket are searched faster than the 16 of DPDK's example. */
	struct rte_ip_frag_tbl *table = rte_ip_frag_table_create(1024, 4, 1024, 15 * rte_get_tsc_hz(), rte_socket_id());
	uint64_t spent = 0, bytes = 0;

	if (pool == NULL || table == NULL)
		rte_exit(1, "cannot make the pool or the table\n");
	for (int batch = 0; batch < BATCHES; batch++) {
		int wholes = 0;

		if (rte_pktmbuf_alloc_bulk(pool, packets, BATCH) != 0)
			rte_exit(1, "no buffer\n");
		for (int nth = 0; nth < BATCH; nth++)
			make(packets[nth], version, batch * BATCH / PARTS + nth / (turns * PARTS) * turns + nth % turns, nth / turns % PARTS);
		uint64_t start = rte_rdtsc_precise();

		for (int first = 0; first < BATCH; first += BURST) {
			for (int nth = first; nth < first + BURST; nth++) {
				struct rte_mbuf *whole = take(table, &dead, packets[nth], start);

				if (whole != NULL)
					packets[wholes++] = whole;
			}
			rte_ip_frag_free_death_row(&dead, 3);
		}
		spent += rte_rdtsc_precise() - start;
		for (int nth = 0; nth < wholes; nth++)
			bytes += packets[nth]->pkt_len;
		rte_pktmbuf_free_bulk(packets, wholes);
	}
	printf("%.2f %" PRIu64 "\n", (double)BATCHES * BATCH * rte_get_tsc_hz() / spent / 1e6, bytes);
	rte_ip_frag_table_destroy(table);
	return rte_eal_cleanup();
}
