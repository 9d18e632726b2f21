/* Preloaded into servers that have no authentication. It acts while HVDNB_GUARD is set: they
   accept their own user, and the hosts whose addresses the variable lists, each between commas.
   If it lists none, they listen on loopback only. With HVDNB_GUARD_PORT, other ports than that
   one are left alone: NCCL closes a connection before it is accepted, and that hides its user. */
#include <arpa/inet.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} endpoint;

/* Both families have their port in the same place. */
static int is_guarded(const endpoint *own) {
    const char *port = getenv("HVDNB_GUARD_PORT");

    if (own->any.sa_family != AF_INET && own->any.sa_family != AF_INET6)
        return 0;
    return !port || (own->v4.sin_port && atoi(port) == ntohs(own->v4.sin_port));
}

int bind(int fd, const struct sockaddr *address, socklen_t length) {
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    const char *peers = getenv("HVDNB_GUARD");

    if (!peers || *peers || length < sizeof v4 || !is_guarded((const endpoint *)address))
        return syscall(SYS_bind, fd, address, length);
    if (length >= sizeof v4 && address->sa_family == AF_INET) {
        memcpy(&v4, address, sizeof v4);
        if (v4.sin_addr.s_addr == htonl(INADDR_ANY))
            v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof v4);
    }
    if (length >= sizeof v6 && address->sa_family == AF_INET6) {
        memcpy(&v6, address, sizeof v6);
        if (IN6_IS_ADDR_UNSPECIFIED(&v6.sin6_addr)) {
            int v6_only = 1;
            socklen_t size = sizeof v6_only;

            /* A socket for both protocols stays reachable at 127.0.0.1. */
            getsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only, &size);
            inet_pton(AF_INET6, v6_only ? "::1" : "::ffff:127.0.0.1", &v6.sin6_addr);
        }
        return syscall(SYS_bind, fd, &v6, sizeof v6);
    }
    return syscall(SYS_bind, fd, address, length);
}

/* As /proc/net/tcp6 writes it. An IPv4 address becomes the IPv6 address that maps it. */
static void spell(const endpoint *end, char *text) {
    unsigned words[4] = {0, 0, htonl(0xffff), end->v4.sin_addr.s_addr};

    if (end->any.sa_family == AF_INET6)
        memcpy(words, &end->v6.sin6_addr, sizeof words);
    sprintf(text, "%08X%08X%08X%08X:%04X", words[0], words[1], words[2], words[3],
            ntohs(end->v4.sin_port));
}

/* Whether this user has a socket from `peer` to `own`. Counts the table's rows as well. */
static int is_listed(const char *path, const char *peer, const char *own, int *rows) {
    char line[512], from[64], to[64];
    unsigned state, user;
    int found = 0;
    FILE *table = fopen(path, "re");

    while (table && !found && fgets(line, sizeof line, table)) {
        if (sscanf(line, "%*s %63s %63s %x %*s %*s %*s %u", from, to, &state, &user) != 4)
            continue;
        ++*rows;
        found = state == 1 /* established */ && user == geteuid() && !strcmp(from, peer) &&
                !strcmp(to, own);
    }
    if (table)
        fclose(table);
    return found;
}

static int is_among(const endpoint *peer, const char *peers) {
    char address[INET_ADDRSTRLEN], entry[INET_ADDRSTRLEN + 2];

    if (peer->any.sa_family == AF_INET)
        inet_ntop(AF_INET, &peer->v4.sin_addr, address, sizeof address);
    else if (IN6_IS_ADDR_V4MAPPED(&peer->v6.sin6_addr))
        inet_ntop(AF_INET, peer->v6.sin6_addr.s6_addr + 12, address, sizeof address);
    else
        return 0;
    sprintf(entry, ",%s,", address);
    return strstr(peers, entry) != NULL;
}

static int is_welcome(int connection, const char *peers) {
    endpoint peer, own;
    socklen_t peer_length = sizeof peer, own_length = sizeof own;
    char from[64], to[64];
    int rows = 0;

    if (getsockname(connection, &own.any, &own_length))
        return 0;
    if (!is_guarded(&own))
        return 1;
    if (getpeername(connection, &peer.any, &peer_length))
        return 0;
    if (is_among(&peer, peers))
        return 1;
    spell(&peer, from);
    spell(&own, to);
    /* The tables can skip a row when they change while being read. */
    for (int attempt = 0; attempt < 3; attempt++) {
        int is_v4 = peer.any.sa_family == AF_INET || IN6_IS_ADDR_V4MAPPED(&peer.v6.sin6_addr);

        if ((is_v4 && is_listed("/proc/net/tcp", from + 24, to + 24, &rows)) ||
            is_listed("/proc/net/tcp6", from, to, &rows))
            return 1;
    }
    return rows == 0; /* Some sandboxes list no sockets at all. */
}

int accept4(int fd, struct sockaddr *address, socklen_t *length, int flags) {
    for (;;) {
        int connection = syscall(SYS_accept4, fd, address, length, flags);
        const char *peers = connection < 0 ? NULL : getenv("HVDNB_GUARD");

        if (!peers || is_welcome(connection, peers))
            return connection;
        close(connection);
    }
}

int accept(int fd, struct sockaddr *address, socklen_t *length) {
    return accept4(fd, address, length, 0);
}
